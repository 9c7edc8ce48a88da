"""From the paths on a command line to sources of known formats."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cudatrainer.dataset.hold_out import VALIDATION_FOLDER
from cudatrainer.dataset.importers.catalogue import Format
from cudatrainer.dataset.importers.detect import UnknownFormatError, detect
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.unpacking import PACKED_SUFFIXES, STANDARD_INPUT, open_input, sources_in
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.aliases import Aliases
from cudatrainer.support.log import log
from cudatrainer.support.platforms import by_name

# In a folder or a tar, a file with one of these must be readable. Any other is passed over unless its content is known.
DATA_SUFFIXES = (".binpack", ".bin", ".plain", ".bf", ".data", ".vf", ".dat", ".pgn", ".book", *PACKED_SUFFIXES)
PROSE_SUFFIXES = ".md", ".rst", ".html"  # they may quote data


def _format_of(source: Source, is_named: bool, given: Format | None, warn: Callable[[str], None]) -> Format | None:
    suffix = source.path.suffix.lower()
    is_data, reason = is_named or suffix in DATA_SUFFIXES, "it is prose"
    try:
        if is_data or suffix not in PROSE_SUFFIXES:
            format = given if given and (is_data or given.name == "csv") and source.peek(1) else detect(source)
            if format is None:
                warn(f"{source.path}: the file is {'cut short before any content' if source.is_cut else 'empty'}")
            return format and (given or format)
    except UnknownFormatError as error:
        if is_data:
            raise
        reason = str(error).removeprefix(f"{source.path}: ")
    warn(f"{source.path}: passing over a file that does not look like training data: {reason}")
    return None


class Input(NamedTuple):
    path: Path
    is_named: bool  # rather than found in a folder
    given_format: Format | None
    size: int | None = None  # None for a pipe, which can be read only once
    first_format: Format | None = None  # of the first source, if it is no pipe

    def sources(
        self, warn: Callable[[str], None] = lambda _: None, advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[tuple[Format, Source, Callable[[], None]]]:
        """Each with a function that tells `advance` how many more bytes of the file have been read."""
        with open_input(self.path) as file:
            done = 0

            def report() -> None:
                nonlocal done
                now = file.tell() if self.size else source.offset
                advance(max(now - done, 0))
                done = now

            for source in sources_in(self.path, file):
                if format := _format_of(source, self.is_named and source.path == self.path, self.given_format, warn):
                    yield format, source, report


def _files_at(path: Path, aliases: Aliases) -> Iterator[Path]:
    if first := aliases.earlier_name(path):
        log.warning(f"{path}: it is {first} again, and is passed over")
    elif path == STANDARD_INPUT or not path.is_dir():
        yield path
    else:
        with file_errors(path, "read the folder"):
            members = by_name(member for member in path.iterdir() if not member.name.startswith("."))
        for member in members:
            if member.name == VALIDATION_FOLDER and member.is_dir():
                log.warning(f"{member}: passing over held-out data; name that folder to convert it")
            elif not (member.is_symlink() and member.is_dir() and path.resolve().is_relative_to(member.resolve())):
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
            status = None if path == STANDARD_INPUT else os.stat(path)
        if is_named and (status is None or stat.S_ISFIFO(status.st_mode)):
            inputs.append(Input(path, is_named, given))
            continue
        if status is None or not stat.S_ISREG(status.st_mode):
            raise TrainerError(f"{path}: not a regular file or a pipe")
        found, remarks = Input(path, is_named, given, status.st_size), list[str]()
        if first := next(found.sources(remarks.append), None):
            inputs.append(found._replace(first_format=first[0]))
        else:
            for remark in remarks or [f"{path}: the archive is empty"]:
                log.warning(remark)
    return inputs
