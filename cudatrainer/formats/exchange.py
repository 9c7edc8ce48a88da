"""Any file that holds the network, as a checkpoint: Caissa's layout, circle with its side file, or a packed net."""

from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats import checkpoint as caissa
from cudatrainer.formats import circle, pnn
from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.formats.circle_model import read_circle_model, write_circle_model
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import PackedNet, pack, unpack

MAGICS = {"caissa": caissa.MAGIC, "circle": circle.MAGIC, "pnn": pnn.MAGIC}


def layout_of(path: Path) -> str:
    with file_errors(path, "read"), open(path, "rb") as file:
        head = file.read(4)
    for layout, magic in MAGICS.items():
        if head.startswith(magic):
            return layout
    cause = f"truncated ({len(head)} bytes)" if len(head) < 4 else "not a checkpoint (.ckpt) or a packed net (.pnn)"
    raise TrainerError(f"{path}: {cause}")


def read_any(path: Path) -> Checkpoint:
    layout = layout_of(path)
    if layout == "pnn":
        return Checkpoint(unpack(pnn.read_net(path)), 0)
    return caissa.read_checkpoint(path) if layout == "caissa" else read_circle_model(path)


def read_packed(path: Path) -> PackedNet:
    return pnn.read_net(path) if layout_of(path) == "pnn" else pack(read_any(path).model)


def require_architecture(asked: str | None, found: Architecture, path: Path) -> None:
    """A file decides its architecture. --arch may only agree."""
    if asked not in (None, found.name):
        raise TrainerError(f"--arch {asked}: {path} is {found.name}. Leave --arch out, or see convertCheckpoint --arch")


def write_any(path: Path, checkpoint: Checkpoint, layout: str) -> None:
    if layout == "caissa":
        caissa.write_checkpoint(path, checkpoint)
    elif layout == "circle":
        write_circle_model(path, checkpoint)
    elif layout == "pnn":
        pnn.write_net(path, pack(checkpoint.model))
    else:
        raise TrainerError(f"unknown layout {layout!r}; expected one of {', '.join(MAGICS)}")
