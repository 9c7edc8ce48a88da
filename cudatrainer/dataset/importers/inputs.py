"""From the paths on a command line to files of known formats, and from those to blocks of entries."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cudatrainer.dataset.importers.catalogue import Format
from cudatrainer.dataset.importers.detect import UnknownFormatError, detect
from cudatrainer.dataset.importers.entries import Entries
from cudatrainer.dataset.importers.normalise import marking_zero_placeholders
from cudatrainer.dataset.importers.readers import READERS
from cudatrainer.dataset.importers.source import COMPRESSED_SUFFIXES, open_source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.aliases import Aliases
from cudatrainer.support.log import log

# In a folder, a file with one of these must be readable. Any other is passed over unless its content is known.
DATA_SUFFIXES = (".binpack", ".bin", ".plain", ".bf", ".data", ".vf", ".dat", ".pgn", *COMPRESSED_SUFFIXES)
PROSE_SUFFIXES = ".md", ".rst", ".html"  # they may quote data


class Input(NamedTuple):
    path: Path
    format: Format
    size: int

    def read(self, tally: Tally, advance: Callable[[int], None] = lambda _: None) -> Iterator[Entries]:
        """`advance` is told how many more bytes of the file have been read."""
        with open_source(self.path) as source:
            blocks, done = READERS[self.format.name](source, tally), 0
            for entries in marking_zero_placeholders(blocks) if self.format.has_zero_placeholders else blocks:
                yield entries
                advance(source.file_offset - done)
                done = source.file_offset
            if source.is_cut:
                tally.cut(f"after {source.offset:,} bytes of content")
        tally.close(self.format.title)


def _files_at(path: Path, aliases: Aliases) -> Iterator[Path]:
    if first := aliases.earlier_name(path):
        log.warning(f"{path}: it is {first} again, and is passed over")
    elif not path.is_dir():
        yield path
    else:
        with file_errors(path, "read the folder"):
            members = sorted(member for member in path.iterdir() if not member.name.startswith("."))
        for member in members:
            if not (member.is_symlink() and member.is_dir() and path.resolve().is_relative_to(member.resolve())):
                yield from _files_at(member, aliases)  # not through a link that leads back up


def list_files(paths: Iterable[Path]) -> list[tuple[Path, bool]]:
    """Each file, and whether it was named rather than found in a folder."""
    aliases = Aliases()
    return [(file, file is path) for path in paths for file in _files_at(path, aliases)]


def identify(files: list[tuple[Path, bool]], given: Format | None) -> list[Input]:
    """Looks at every file, so that a long job does not fail on its last one for want of a format."""
    inputs = []
    for path, is_named in files:
        with file_errors(path, "read"):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise TrainerError(f"{path}: not a regular file")
        is_data = is_named or path.suffix.lower() in DATA_SUFFIXES
        try:
            if not is_data and path.suffix.lower() in PROSE_SUFFIXES:
                raise UnknownFormatError
            format = given if given and is_data and status.st_size else detect(path)
        except UnknownFormatError:
            if is_data:
                raise
            log.warning(f"{path}: passing over a file that does not look like training data")
            continue
        if format is None:
            log.warning(f"{path}: the file is empty")
        else:
            inputs.append(Input(path, given or format, status.st_size))
    return inputs
