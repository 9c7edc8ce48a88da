"""The formats that can be read. Their readers are in `readers.py`, so that `--help` can list them without numba."""

from contextlib import suppress
from typing import NamedTuple

from cudatrainer.support import values


class Format(NamedTuple):
    name: str  # for --format
    title: str
    unit: str  # what is skipped when something is bad
    position_bytes: float = 0  # exact for records, typical for games, and 0 for text
    is_stockfishs: bool = False  # its labels are the mover's, and its writers give skipped positions a score of 0

    @property
    def is_text(self) -> bool:
        return not self.position_bytes

    @property
    def has_games(self) -> bool:
        return self.unit in ("chunk", "game")

    @property
    def has_moves(self) -> bool:
        return self.has_games or self.is_stockfishs

    @property
    def has_records(self) -> bool:
        """Whether its records have one size, so that any of them can be found."""
        return self.unit == "record" and not self.is_text


FORMATS = {
    format.name: format
    for format in (
        Format("binpack", "Stockfish binpack", "chunk", 2.5, is_stockfishs=True),
        Format("bin", "Stockfish bin", "record", 40, is_stockfishs=True),
        Format("plain", "Stockfish plain", "record", is_stockfishs=True),
        Format("bullet", "bulletformat", "record", 32),
        Format("bullet-text", "bullet text", "line"),
        Format("marlin", "marlinformat", "record", 32),
        Format("viri", "viriformat", "game", 4.4),
        Format("caissa", "Caissa's records", "record", 32),
        Format("caissa-text", "Caissa's text", "line"),
        Format("pgn", "PGN", "game"),
        Format("epd", "EPD", "line"),
        Format("csv", "CSV", "line"),
        Format("jsonl", "JSON lines", "line"),
    )
}
CAISSA = FORMATS["caissa"]
WRITTEN = "caissa", "viri", "binpack", "bullet", "marlin", "bullet-text"
WRITTEN_SUFFIXES = {".vf": "viri", ".binpack": "binpack", ".bf": "bullet", ".marlin": "marlin", ".txt": "bullet-text"}
COLUMNS = "fen", "score", "mate", "result"


class Dialect(NamedTuple):
    """What a file cannot say of itself."""

    scores_for: str | None = None  # white or mover; otherwise as the format has it
    results_for: str | None = None
    result_codes: tuple[float, ...] | None = None  # of a loss, a draw and a win, in text
    columns: tuple[str, ...] | None = None  # of a table


def format_named(name: str) -> Format:
    """A parser in the manner of `cudatrainer.support.values`. It takes bulletformat for bullet, and so on."""
    short = name.lower().removesuffix("format").removeprefix("stockfish-")
    if short not in FORMATS:
        raise ValueError(f"one of {', '.join(FORMATS)}")
    return FORMATS[short]


def written_format_named(name: str) -> Format:
    with suppress(ValueError):
        if (format := format_named(name)).name in WRITTEN:
            return format
    raise ValueError(f"one of {', '.join(WRITTEN)}")


def result_codes(text: str) -> tuple[float, ...]:
    expected = "three different numbers from -9 to 9, whole or 0.5, such as -1,0,1"
    try:
        codes = tuple(map(values.number(-9, 9), text.split(",")))
    except ValueError:
        raise ValueError(expected) from None
    if len(codes) != 3 or len(set(codes)) != 3 or any(code % 1 and code != 0.5 for code in codes):
        raise ValueError(expected)
    return codes


def column_names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip().lower() for name in text.split(","))
    known = [name for name in names if name in COLUMNS]
    if "fen" not in known or len(known) < 2 or len(set(known)) < len(known):
        raise ValueError("fen, and score or result, in their order and with any other word for a column to pass over")
    return names
