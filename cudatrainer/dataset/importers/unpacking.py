"""From a file or a pipe to its sources: xopen decompresses it, and tarfile takes it apart."""

import tarfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, cast

from cudatrainer.dataset.importers.source import PIECE_BYTES, Source
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.log import log
from cudatrainer.support.text import printable
from cudatrainer.support.zipping import zipped

STANDARD_INPUT = Path("-")
PACKED_SUFFIXES = ".gz", ".zst", ".bz2", ".xz", ".tar", ".tgz"
# Longer than xopen's own, which the first ranks of a board can match. pzstd starts with a skippable frame.
MAGICS = {
    b"\x1f\x8b\x08": "gz",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zst",
    b"\x50\x2a\x4d\x18": "zst",
}
BZIP2_BLOCKS = b"1AY&SY", b"\x17rE8P\x90"
TAR_MAGIC, TAR_MAGIC_AT = b"ustar", 257
DEEPEST_NESTING = 3


def compression_of(head: bytes) -> str | None:
    found = next((name for magic, name in MAGICS.items() if head.startswith(magic)), None)
    with suppress(zlib.error):
        if found == "gz":
            zlib.decompressobj(wbits=31).decompress(head, 1)
        return found if found != "bz2" or head.startswith(BZIP2_BLOCKS, 4) else None
    return None


def _decompressed(path: Path, file: BufferedReader, compression: str) -> Iterator[bytes]:
    content, given = zipped(path, file, "rb", compression), 0
    try:
        while piece := content.read1(PIECE_BYTES):
            given += len(piece)
            yield piece
    except EOFError:
        with suppress(OSError, AttributeError):  # a pipe cannot go back for the piece that gzip's reader dropped
            if (lost := content.tell() - given) > 0:
                content.seek(given)
                yield content.read1(lost)
        raise
    except Exception as error:  # each format's library has its own
        raise TrainerError(f"{path}: cannot decompress: {error}") from None


def _plain(file: BufferedReader) -> Iterator[bytes]:
    try:
        yield from iter(lambda: file.read1(PIECE_BYTES), b"")
    except tarfile.ReadError:
        raise EOFError from None


def _members(archive: Source, depth: int) -> Iterator[Source]:
    try:
        with tarfile.open(fileobj=cast(IO[bytes], archive), mode="r|", bufsize=PIECE_BYTES) as members:
            for member in members:
                if member.isfile() and not Path(member.name).name.startswith("."):
                    name = Path(f"{archive.path}/{printable(member.name)}")
                    yield from sources_in(name, cast(BufferedReader, members.extractfile(member)), depth + 1)
            # tarfile takes any bad or partial header for the end. The true end is two blocks of zeros.
            rest = cast(IO[bytes], members.fileobj).read(PIECE_BYTES)
    except (tarfile.TarError, ValueError, RecursionError) as error:
        if archive.peek(1):
            raise TrainerError(f"{archive.path}: cannot unpack: {error}") from None
        rest = b""
    if any(rest):
        raise TrainerError(f"{archive.path}: cannot unpack: it is damaged, or has more after its end")
    if archive.is_cut or not rest:
        log.warning(f"{archive.path}: the archive is cut short; using what comes before that")


def sources_in(path: Path, file: BufferedReader, depth: int = 0) -> Generator[Source, None, None]:
    """One, unless it is a tar. Each must be done with before the next is taken."""
    with file_errors(path, "read"):
        compression = compression_of(file.peek())
    source = Source(path, _decompressed(path, file, compression) if compression else _plain(file))
    if depth < DEEPEST_NESTING and source.peek(TAR_MAGIC_AT + len(TAR_MAGIC))[TAR_MAGIC_AT:] == TAR_MAGIC:
        yield from _members(source, depth)
    else:
        yield source


def open_input(path: Path) -> BufferedReader:
    with file_errors(path, "read"):
        if path == STANDARD_INPUT:
            return open(0, "rb", closefd=False)
        return open(path, "rb")
