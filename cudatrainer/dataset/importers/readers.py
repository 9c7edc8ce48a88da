"""Each format's reader. It gives blocks of entries, each of which may be overwritten by the next."""

from collections.abc import Callable, Iterator

from cudatrainer.dataset.importers import (
    binpack,
    fixed_size,
    named_fields,
    one_line,
    stockfish_bin,
    stockfish_plain,
    viriformat,
)
from cudatrainer.dataset.importers.catalogue import Dialect, Format
from cudatrainer.dataset.importers.entries import Entries, turn_results, turn_scores
from cudatrainer.dataset.importers.normalise import marking_zero_placeholders
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.errors import TrainerError


def _read_pgn(source: Source, tally: Tally, dialect: Dialect) -> Iterator[Entries]:
    try:
        from cudatrainer.dataset.importers.pgn import read
    except ModuleNotFoundError as error:
        if error.name != "chess":
            raise
        raise TrainerError(f"{source.path}: reading PGN needs python-chess: pip install chess") from None
    return read(source, tally, dialect)


BINARY_READERS: dict[str, Callable[[Source, Tally], Iterator[Entries]]] = {
    "binpack": binpack.read,
    "bin": stockfish_bin.read,
    "bullet": fixed_size.read_bullet,
    "marlin": fixed_size.read_marlin,
    "viri": viriformat.read,
    "caissa": fixed_size.read_caissa,
}
TEXT_READERS: dict[str, Callable[[Source, Tally, Dialect], Iterator[Entries]]] = {
    "plain": stockfish_plain.read,
    "bullet-text": one_line.read,
    "caissa-text": one_line.read,
    "pgn": _read_pgn,
    "epd": named_fields.read_epd,
    "csv": named_fields.read_csv,
    "jsonl": named_fields.read_jsonl,
}


def read_entries(format: Format, source: Source, tally: Tally, dialect: Dialect = Dialect()) -> Iterator[Entries]:  # noqa: B008
    """With labels for White, if the format or the dialect is right about whose they are."""
    name = format.name
    blocks = TEXT_READERS[name](source, tally, dialect) if format.is_text else BINARY_READERS[name](source, tally)
    for entries in marking_zero_placeholders(blocks) if format.is_stockfishs else blocks:
        if dialect.scores_for:
            were_movers = (entries["was_movers"] == 1) | format.is_stockfishs
            turn_scores(entries, were_movers != (dialect.scores_for == "mover"))
        if dialect.results_for and format.is_stockfishs != (dialect.results_for == "mover"):
            turn_results(entries)
        yield entries
