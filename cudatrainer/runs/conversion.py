"""The whole job of convertCheckpoint."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cudatrainer.errors import TrainerError
from cudatrainer.formats import net_files
from cudatrainer.formats.bullet_state import read_bullet_state, state_files
from cudatrainer.formats.checkpoint import Checkpoint, read_checkpoint, read_summary
from cudatrainer.formats.circle_model import side_file
from cudatrainer.formats.exchange import NET_LAYOUTS, exported, require_kind_of_net
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.likeness import read_alike
from cudatrainer.nets.model import PackedNet, unpack
from cudatrainer.nets.reshaping import have_same_layers
from cudatrainer.runs.export import Output
from cudatrainer.runs.loading import find_net, layout_at, load_checkpoint
from cudatrainer.runs.neighbours import checkpoint_beside
from cudatrainer.runs.probes import judges_better
from cudatrainer.runs.succession import is_unpacked_net
from cudatrainer.runs.upgrade import adopted, upgrade_checkpoint, upgrade_net
from cudatrainer.support.log import log

BULLETS_DECAY = 0.01


class BulletRun(NamedTuple):
    """What bullet's optimiser_state does not say."""

    positions: int
    batch_size: int


def _is_earlier_conversion(path: Path) -> bool:
    with suppress(TrainerError):
        return path.is_file() and not read_summary(path).positions and is_unpacked_net(read_checkpoint(path))
    return False


class Conversion(NamedTuple):
    source: Path
    asked: Architecture | None
    arch_files: list[Path]  # what `asked` was read from
    bullet: BulletRun

    def write(self, path: Path, layout: str, overwrite: bool) -> list[Path]:
        """Returns the files that it has written."""
        source, asked, to_net = self.source, self.asked, layout in NET_LAYOUTS
        inputs = [*self.arch_files, *(state_files(source) if source.is_dir() else [source, side_file(source)])]
        output = Output(path, inputs, overwrite)
        if source.is_dir():
            original = self._bullets_checkpoint()
        elif layout_at(source, asked) != "pnn":
            original = load_checkpoint(source, asked)
        else:
            if not _is_earlier_conversion(checkpoint_beside(source)):
                output = output._replace(inputs=[*inputs, checkpoint_beside(source)])
            net = self._net(to_net)
            if to_net:  # as integers throughout, since a large bias would not survive float32
                self._tell_width(net.architecture)
                require_kind_of_net(layout, asked or net.architecture)
                return output.write_net(upgrade_net(net, asked, source) if asked else net)
            original = Checkpoint(unpack(net), 0)
        self._tell_width(original.model.architecture)
        checkpoint = adopted(original.model, original.positions) if original.run is None else original
        checkpoint = upgrade_checkpoint(checkpoint, asked, source) if asked else checkpoint
        if to_net:
            require_kind_of_net(layout, checkpoint.model.architecture)
            return output.write_net(exported(checkpoint.model, path), original)
        return output.write_checkpoint(checkpoint, layout)

    def _bullets_checkpoint(self) -> Checkpoint:
        if not self.asked:
            raise TrainerError(f"{self.source} is a folder; if it is bullet's optimiser_state, give its --arch")
        model = read_bullet_state(self.source, self.asked, self.bullet.batch_size)
        return adopted(model, self.bullet.positions, batchSize=self.bullet.batch_size, ftDecay=BULLETS_DECAY)

    def _net(self, to_net: bool) -> PackedNet:
        """An edit of a preset that keeps its header may describe the input, or only the output.

        If no neighbour tells, the reading that clearly judges better is right. Failing that, the command tells: nobody
        converts a net to the file that it already is.
        """
        asked, by_header = self.asked, None
        with suppress(TrainerError):
            by_header = net_files.read_net(self.source) if asked else None
        is_ambiguous = (
            asked is not None
            and by_header is not None
            and by_header.architecture.layout.container == asked.layout.container
            and not read_alike(by_header.architecture, asked)
            and have_same_layers(by_header.architecture, asked)
        )
        if not by_header or not is_ambiguous:
            return find_net(self.source, asked).net
        try:
            as_asked, witness = find_net(self.source, asked)
        except TrainerError:  # its size is not that of the edit
            return by_header
        likely, other = (by_header, as_asked) if to_net else (as_asked, by_header)
        return as_asked if witness else other if judges_better(other, likely) else likely

    def _tell_width(self, found: Architecture) -> None:
        if self.asked and self.arch_files and self.asked.width != found.width:
            log.warning(
                f"{self.arch_files[0].name} says width {self.asked.width}, but {self.source} is {found.width} wide, "
                "and a conversion keeps the width"
            )
