"""The formats that can be read. A reader is imported when it is used, so `--help` can list them quickly."""

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from cudatrainer.errors import TrainerError

if TYPE_CHECKING:
    from cudatrainer.dataset.importers.entries import Entries
    from cudatrainer.dataset.importers.source import Source
    from cudatrainer.dataset.importers.tally import Tally


class Format(NamedTuple):
    name: str  # for --format
    title: str
    unit: str  # what is skipped when something is bad
    reader: str
    has_zero_placeholders: bool = False

    def read(self, source: "Source", tally: "Tally") -> Iterator["Entries"]:
        """Blocks of entries. Each may be overwritten by the next."""
        module, function = self.reader.split(".")
        try:
            return getattr(importlib.import_module(f"{__package__}.{module}"), function)(source, tally)
        except ModuleNotFoundError as error:
            if error.name != "chess":
                raise
            raise TrainerError(f"{source.path}: reading PGN needs python-chess: pip install chess") from None


FORMATS = {
    format.name: format
    for format in (
        Format("binpack", "Stockfish binpack", "chunk", "binpack.read", True),
        Format("bin", "Stockfish bin", "record", "stockfish_bin.read", True),
        Format("plain", "Stockfish plain", "record", "stockfish_plain.read", True),
        Format("bullet", "bulletformat", "record", "fixed_size.read_bullet"),
        Format("bullet-text", "bullet text", "line", "one_line.read"),
        Format("marlin", "marlinformat", "record", "fixed_size.read_marlin"),
        Format("viri", "viriformat", "game", "viriformat.read"),
        Format("caissa", "Caissa's records", "record", "fixed_size.read_caissa"),
        Format("caissa-text", "Caissa's text", "line", "one_line.read"),
        Format("pgn", "PGN", "game", "pgn.read"),
    )
}


def format_named(name: str) -> Format:
    """A parser in the manner of `cudatrainer.values`. It takes bulletformat for bullet, and so on."""
    short = name.lower().removesuffix("format").removeprefix("stockfish-")
    if short not in FORMATS:
        raise ValueError(f"one of {', '.join(FORMATS)}")
    return FORMATS[short]
