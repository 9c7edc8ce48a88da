"""Each format's reader. It gives blocks of entries, each of which may be overwritten by the next."""

from collections.abc import Callable, Iterator

from cudatrainer.dataset.importers import binpack, fixed_size, one_line, stockfish_bin, stockfish_plain, viriformat
from cudatrainer.dataset.importers.entries import Entries
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.errors import TrainerError


def _read_pgn(source: Source, tally: Tally) -> Iterator[Entries]:
    try:
        from cudatrainer.dataset.importers.pgn import read
    except ModuleNotFoundError as error:
        if error.name != "chess":
            raise
        raise TrainerError(f"{source.path}: reading PGN needs python-chess: pip install chess") from None
    return read(source, tally)


READERS: dict[str, Callable[[Source, Tally], Iterator[Entries]]] = {
    "binpack": binpack.read,
    "bin": stockfish_bin.read,
    "plain": stockfish_plain.read,
    "bullet": fixed_size.read_bullet,
    "bullet-text": one_line.read,
    "marlin": fixed_size.read_marlin,
    "viri": viriformat.read,
    "caissa": fixed_size.read_caissa,
    "caissa-text": one_line.read,
    "pgn": _read_pgn,
}
