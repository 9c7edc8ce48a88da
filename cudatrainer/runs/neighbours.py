"""What the checkpoint beside a packed net says of the net's architecture, and whether it is to be believed.

A name proves nothing, since a file may have been copied over another. So the weights are compared too.
"""

import os
import re
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import Checkpoint, read_summary
from cudatrainer.formats.circle_model import side_file
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.likeness import are_kin, have_one_file
from cudatrainer.nets.model import AVERAGE, Model, PackedNet, pack
from cudatrainer.nets.presets import ADDED_FACTORIZER, PRESETS
from cudatrainer.runs.folder import MILESTONE

TAIL_BYTES = 4096  # of a table; they hold its last rows


class Relation(Enum):
    """How a net is related to the checkpoint beside it."""

    OWN = auto()  # it was packed from that checkpoint, or by its run at another time
    DOUBTFUL = auto()
    FOREIGN = auto()


def checkpoint_beside(net: Path) -> Path:
    """An average, an early best or a snapshot may have only that of the run's latest net."""
    own = net.parent / f"{net.stem}.ckpt"
    return own if own.exists() else net.parent / (re.sub(f"(-best|-average|{MILESTONE})$", "", net.stem) + ".ckpt")


def with_neighbours(path: Path) -> list[Path]:
    """All the files that reading a net or a checkpoint may open."""
    return [path, side_file(path), checkpoint_beside(path)]


def as_packed(architecture: Architecture) -> Architecture:
    """Without what a recipe has done to the factorizer, which a packed net does not have."""
    preset = PRESETS.get(architecture.name.removesuffix(ADDED_FACTORIZER))
    return preset.with_width(architecture.width) if preset else architecture.with_factorizer(True)


def architecture_beside(net: Path) -> Architecture | None:
    """Only a claim, until `relation_of` has confirmed it."""
    with suppress(TrainerError, OSError):
        if (checkpoint := checkpoint_beside(net)).is_file():  # opening a FIFO would hang
            return as_packed(read_summary(checkpoint).architecture)
    return None


def is_packed_from(net: PackedNet, model: Model) -> bool:
    """From its weights or their average. The net may be in other scales or another order."""
    architecture = net.architecture.with_factorizer(model.architecture.topology.ft.is_factorized)
    shapes = {tensor.name: tensor.shape for tensor in model.architecture.topology.tensors}
    if any(shapes.get(tensor.name) != tensor.shape for tensor in net.architecture.topology.tensors):
        return False
    if model.architecture.pieces.factorizer and not architecture.pieces.factorizer:
        architecture = model.architecture
    packings = (pack(Model(architecture, w, {}, {}, {})) for w in (model.weights, model.extras.get(AVERAGE)) if w)
    return any(have_one_file(net, each) for each in packings)


def last_positions(table: Path) -> int:
    with suppress(OSError, ValueError, IndexError):
        if table.is_file():
            with open(table, "rb") as file:
                column = file.readline(TAIL_BYTES).rstrip().split(b"\t").index(b"positions")
                file.seek(max(os.fstat(file.fileno()).st_size - TAIL_BYTES, 0))
                return int(file.read(TAIL_BYTES).split(b"\n")[-2].split(b"\t")[column])
    return 0


def _is_of_another_moment(net: Path, checkpoint: Checkpoint) -> bool:
    """Whether the run is expected to have other weights in this file than in the checkpoint."""
    prefix = checkpoint_beside(net).with_suffix("")
    if net.stem not in (prefix.name, f"{prefix.name}-average"):
        return True
    tables = (Path(f"{prefix}-{name}.tsv") for name in ("progress", "results"))
    return max(map(last_positions, tables)) > checkpoint.positions


def relation_of(path: Path, net: PackedNet, checkpoint: Checkpoint) -> Relation:
    """`net` is the file at `path`, as the checkpoint's architecture reads it."""
    model = checkpoint.model
    if is_packed_from(net, model):
        return Relation.OWN
    is_kin = are_kin(net.architecture.topology, net.tensors, pack(model).tensors)
    if is_kin != _is_of_another_moment(path, checkpoint):
        return Relation.DOUBTFUL
    return Relation.OWN if is_kin else Relation.FOREIGN
