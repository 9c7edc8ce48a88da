"""Opens a net or a checkpoint that a user names, under the architecture that it or the files beside it tell."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudatrainer.errors import TrainerError
from cudatrainer.formats import net_files
from cudatrainer.formats.checkpoint import Checkpoint, read_checkpoint
from cudatrainer.formats.circle_model import read_circle_model, side_file
from cudatrainer.formats.exchange import exported, layout_of, require_architecture
from cudatrainer.formats.net_side_file import architecture_in_side_file
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.likeness import read_alike
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.presets import PRESETS, differing_keys
from cudatrainer.runs.neighbours import Relation, architecture_beside, checkpoint_beside, is_packed_from, relation_of
from cudatrainer.runs.succession import is_unpacked_net
from cudatrainer.support.log import log


class FoundNet(NamedTuple):
    net: PackedNet
    witness: Path | None  # the side file or the checkpoint that confirms its architecture


def _read_as(path: Path, architecture: Architecture | None) -> PackedNet | None:
    with suppress(TrainerError):
        return net_files.read_net(path, architecture)
    return None


def _claims(path: Path) -> Iterator[Architecture | None]:
    yield architecture_in_side_file(path)
    yield architecture_beside(path)


def layout_at(path: Path, asked: Architecture | None = None) -> str:
    """As `layout_of`, but a neighbour can show a file without a header to be a net, as `asked` can."""
    with suppress(TrainerError):
        if (layout := layout_of(path, asked)) != "circle":
            return layout
    for claim in _claims(path) if path.is_file() else ():
        if net_files.may_be_plain_net(path, claim):
            return "pnn"
    return layout_of(path, asked)


def _by_checkpoint(path: Path, asked: Architecture | None) -> FoundNet | None:
    claim, beside = architecture_beside(path), checkpoint_beside(path)
    net = _read_as(path, claim) if claim else None
    if not claim or not net or net.architecture != claim:
        return None
    if asked and read_alike(asked, claim):
        net = replace(net, architecture=asked.with_width(claim.width))
    if net_files.is_told_by_header(claim) and (not asked or read_alike(asked, claim)):
        return FoundNet(net, beside)
    try:
        checkpoint = read_checkpoint(beside)
        relation = relation_of(path, PackedNet(claim, net.tensors), checkpoint)
    except TrainerError:
        checkpoint, relation = None, Relation.DOUBTFUL
    if asked and checkpoint and is_unpacked_net(checkpoint):
        return None  # it only repeats an earlier --arch, which this one may be correcting
    if relation is Relation.OWN:
        return FoundNet(net, beside)
    if relation is Relation.FOREIGN or asked:
        return None
    if checkpoint and (by_header := _read_as(path, None)) and is_packed_from(by_header, checkpoint.model):
        return None  # the checkpoint was converted from this net, to another order
    raise TrainerError(
        f"{path}: {beside.name} beside it is of {claim.name}, but does not show that this net is its own. "
        f"Give the net's --arch; printArch {beside} prints that one"
    )


def _by_its_size(path: Path, asked: Architecture | None) -> FoundNet:
    """Some engines' nets differ only in their width and king map, so one passes for another at another width."""
    net = net_files.read_net(path, asked)
    found = net.architecture
    has_header = bool(found.layout.container.header(found.topology))
    if asked and asked.name not in PRESETS and asked.width != found.width and not has_header:
        log.warning(
            f"{path} has the size of a net of width {found.width}, but its architecture file says {asked.width}. "
            "If that file is another engine's, the evals are wrong"
        )
    return FoundNet(net, None)


def find_net(path: Path, asked: Architecture | None = None) -> FoundNet:
    """A neighbour decides, unless `asked` reads the net alike. The caller judges a net that is not as asked."""
    if told := architecture_in_side_file(path):
        return FoundNet(net_files.read_net(path, asked if asked and read_alike(asked, told) else told), side_file(path))
    return _by_checkpoint(path, asked) or _by_its_size(path, asked)


def require_agreement(path: Path, found: FoundNet, asked: Architecture | None, flag: str = "--arch") -> None:
    told = found.net.architecture
    if asked and found.witness and not read_alike(asked, told):
        raise TrainerError(
            f"{flag} {asked.name}: {path} is {told.name}, as {found.witness.name} beside it shows, which differs in "
            f"{', '.join(differing_keys(asked, told))}. Leave {flag} out, or see convertCheckpoint --arch"
        )
    require_architecture(asked, told, path, flag)


def _lone_circle(path: Path, asked: Architecture | None) -> Checkpoint:
    """Without its side file, a circle checkpoint has only the sizes of its tensors."""
    if architecture_beside(path):
        with suppress(TrainerError):
            beside = read_checkpoint(checkpoint_beside(path)).model
            found = read_circle_model(path, beside.architecture)
            weights = found.model.weights
            if found.model.architecture == beside.architecture and all(
                np.array_equal(weights[name], beside.weights[name]) for name in weights
            ):
                return found
    found = read_circle_model(path, asked)
    architecture = found.model.architecture
    factorizer, guesses = architecture.topology.table_layers[0].factorizer, []
    if factorizer and architecture.topology.ft.is_factorized and found.model.weights[factorizer.name].any():
        guesses.append("its run had the factorizer on")
    if not asked or asked.name != architecture.name:
        guesses.append(f"it is of {architecture.name}; if not, give its --arch")
    if guesses:
        side = side_file(path).name
        log.warning(f"{path}: without its side file {side}, this assumes that {', and that '.join(guesses)}")
    return found


def load_checkpoint(path: Path, asked: Architecture | None = None) -> Checkpoint:
    """Reads either layout. `asked` counts only where the file does not tell its architecture."""
    if layout_of(path) == "caissa":
        return read_checkpoint(path)
    return read_circle_model(path) if side_file(path).exists() else _lone_circle(path, asked)


def load_packed(path: Path, asked: Architecture | None = None) -> PackedNet:
    """A net, or the one that a checkpoint packs to. `asked` may only agree with it."""
    if layout_at(path, asked) == "pnn":
        found = find_net(path, asked)
    else:
        found = FoundNet(exported(load_checkpoint(path, asked).model, path), None)
    require_agreement(path, found, asked)
    return found.net
