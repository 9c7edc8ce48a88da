"""The formats that can be read. Their readers are in `readers.py`, so that `--help` can list them without numba."""

from typing import NamedTuple


class Format(NamedTuple):
    name: str  # for --format
    title: str
    unit: str  # what is skipped when something is bad
    has_zero_placeholders: bool = False  # its writers give skipped positions a score of 0


FORMATS = {
    format.name: format
    for format in (
        Format("binpack", "Stockfish binpack", "chunk", has_zero_placeholders=True),
        Format("bin", "Stockfish bin", "record", has_zero_placeholders=True),
        Format("plain", "Stockfish plain", "record", has_zero_placeholders=True),
        Format("bullet", "bulletformat", "record"),
        Format("bullet-text", "bullet text", "line"),
        Format("marlin", "marlinformat", "record"),
        Format("viri", "viriformat", "game"),
        Format("caissa", "Caissa's records", "record"),
        Format("caissa-text", "Caissa's text", "line"),
        Format("pgn", "PGN", "game"),
    )
}


def format_named(name: str) -> Format:
    """A parser in the manner of `cudatrainer.support.values`. It takes bulletformat for bullet, and so on."""
    short = name.lower().removesuffix("format").removeprefix("stockfish-")
    if short not in FORMATS:
        raise ValueError(f"one of {', '.join(FORMATS)}")
    return FORMATS[short]
