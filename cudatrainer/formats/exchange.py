"""Any file that holds the network, as a checkpoint: Caissa's layout, circle with its side file, or a packed net.

These functions go by the file alone. `runs/loading.py` also asks the files beside it.
"""

from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats import checkpoint as caissa
from cudatrainer.formats import circle, net_files
from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.formats.circle_model import read_circle_model, write_circle_model
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.containers import NET_SUFFIXES
from cudatrainer.nets.model import Model, PackedNet, check_fits, pack, unpack
from cudatrainer.nets.presets import PRESETS, differing_keys, with_added_factorizer

MAGICS = {"caissa": caissa.MAGIC, "circle": circle.MAGIC}
NET_LAYOUTS = tuple(
    suffix[1:] for suffix in NET_SUFFIXES
)  # each word means the engine's file, whichever the architecture has


def layout_of(path: Path, asked: Architecture | None = None) -> str:
    """A key of MAGICS, or `pnn` for any packed net. One without a header counts only if `asked` has none."""
    with file_errors(path, "read"), open(path, "rb") as file:
        head = file.read(4)
    found = [layout for layout, magic in MAGICS.items() if head.startswith(magic)]
    if net_files.container_of(head, asked):
        return "pnn"
    if not found and asked and not asked.layout.container.tells_kind:
        return "pnn"
    if found == ["circle"] and net_files.may_be_plain_net(path, asked):  # a weight may look like that short magic
        return "pnn"
    if found:
        return found[0]
    if len(head) < 4:
        raise TrainerError(f"{path}: truncated ({len(head)} bytes)")
    raise TrainerError(
        f"{path}: not a checkpoint (.ckpt) or a known version of Caissa's .pnn or Stockfish's .nnue; "
        f"{net_files.HEADERLESS_HINT}"
    )


def read_any(path: Path, asked: Architecture | None = None) -> Checkpoint:
    layout = layout_of(path, asked)
    if layout == "pnn":
        return Checkpoint(unpack(net_files.read_net(path, asked)), 0)
    return caissa.read_checkpoint(path) if layout == "caissa" else read_circle_model(path)


def exported(model: Model, path: Path) -> PackedNet:
    check_fits(model.architecture.topology, model.weights, path)
    return pack(model)


def is_as_asked(asked: Architecture, found: Architecture) -> bool:
    """At any width, and whether or not a recipe has given it a factorizer."""
    return found.name in (asked.name, with_added_factorizer(asked).name)


def require_architecture(asked: Architecture | None, found: Architecture, path: Path, flag: str = "--arch") -> None:
    """A file decides its architecture. --arch may only agree."""
    if asked and not is_as_asked(asked, found):
        is_own = not {asked.name, found.name} <= PRESETS.keys()
        keys = f", which differs in {', '.join(differing_keys(asked, found))}" if is_own else ""
        raise TrainerError(
            f"{flag} {asked.name}: {path} is {found.name}{keys}. Leave {flag} out, or see convertCheckpoint --arch"
        )


def require_kind_of_net(layout: str, architecture: Architecture) -> None:
    if layout == "nnue" and architecture.layout.suffix != ".nnue":
        raise TrainerError(
            f"nnue: {architecture.name} is none of Stockfish's networks, so Stockfish could not load it; "
            f"{architecture.layout.suffix[1:]} writes its own kind of file"
        )


def write_any(path: Path, checkpoint: Checkpoint, layout: str) -> None:
    """In either layout of a checkpoint."""
    {"caissa": caissa.write_checkpoint, "circle": write_circle_model}[layout](path, checkpoint)
