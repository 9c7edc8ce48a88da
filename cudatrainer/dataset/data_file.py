"""One file of training data, which self-play may still be appending to."""

import os
import stat
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import FAULTS, RECORD, Records, as_words, find_faults
from cudatrainer.dataset.importers.catalogue import CAISSA, Format
from cudatrainer.dataset.order import count_alike_neighbours, is_game_order
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.log import log
from cudatrainer.support.platforms import open_without_waiting
from kernels.spec import ceil_div

BLOCK_RECORDS = 4096
PROBE_RECORDS = 256
JUDGED_BLOCKS = 512


def refuse_if_foreign(files: Iterable[Path], to_convert: Path) -> None:
    from cudatrainer.dataset.importers.detect import conversion_advice  # a run on good data needs no importer

    for path in files:
        if advice := conversion_advice(path, to_convert):
            raise TrainerError(advice)


def _read_at(file: FileIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)


def _probes(file: FileIO, size: int) -> list[bytes]:
    """The start, the middle and the end of the first `size` bytes."""
    last = max(size // RECORD.itemsize - PROBE_RECORDS, 0)
    length = min(PROBE_RECORDS * RECORD.itemsize, size)
    return [_read_at(file, first * RECORD.itemsize, length) for first in (0, last // 2, last)]


def _records(content: bytes) -> Records:
    return as_words(np.frombuffer(content, RECORD, len(content) // RECORD.itemsize).copy())


def _faults(content: bytes) -> NDArray[np.uint8]:
    return find_faults(_records(content))


def _is_game_order(probes: list[bytes]) -> bool:
    records = _records(b"".join(probes))
    return is_game_order(count_alike_neighbours(records), len(records) - 1)


def _is_text(head: bytes) -> bool:
    return bool(head) and all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head.removeprefix(b"\xef\xbb\xbf"))


def starts_like_records(head: bytes) -> bool:
    faults = _faults(head[: PROBE_RECORDS * RECORD.itemsize])
    return not _is_text(head) and 2 * int(np.count_nonzero(faults)) <= len(faults)


@dataclass(eq=False)
class DataFile:
    path: Path
    format: Format
    size: int  # as it was first seen
    inode: int
    modified_ns: int
    checksum: int  # of the probes
    is_suspect: bool  # a probe has an invalid record
    is_in_game_order: bool  # by the probes of Caissa's records
    location: Path  # absolute, since a program may change its working folder during a run
    was_rewritten: bool = False

    @classmethod
    def probed(cls, path: Path, format: Format = CAISSA, most_bytes: int | None = None) -> tuple[Self, bytes]:
        """With its first bytes. As Caissa's records, it refuses a file that holds something else."""
        with file_errors(path, "read"):
            if not stat.S_ISREG(path.stat().st_mode):
                raise TrainerError(f"{path}: not a regular file")
            with FileIO(path) as opened:
                status = os.fstat(opened.fileno())
                size = status.st_size if most_bytes is None else min(status.st_size, most_bytes)
                head, *_ = probes = _probes(opened, size)
        is_suspect = format == CAISSA and any(_faults(probe).any() for probe in probes)
        marks = status.st_ino, status.st_mtime_ns, zlib.crc32(b"".join(probes))
        file = cls(path, format, size, *marks, is_suspect, format == CAISSA and _is_game_order(probes), path.absolute())
        if format == CAISSA and not starts_like_records(head):
            refuse_if_foreign([path], path)
            if _is_text(head):
                raise TrainerError(f"{path}: this is text, not Caissa's 32-byte training records")
            file.require_mostly_valid()
        if size == 0:
            log.warning(f"{path}: the file is empty")
        elif format.has_records and (stray := size % int(format.position_bytes)):
            log.warning(f"{path}: skipping 1 partial record ({stray} bytes) at the end")
        return file, head

    @property
    def records(self) -> int:
        """Only an estimate, if it holds games."""
        return int(self.size // self.format.position_bytes)

    def is_copy_of(self, other: "DataFile") -> bool:
        """Or the same file, which may have grown between the two looks at it."""
        is_same = (self.size, self.checksum) == (other.size, other.checksum)
        return is_same or (self.inode == other.inode and self.location.samefile(other.location))

    def require_mostly_valid(self) -> None:
        """Judges all of a suspect file, or blocks from all over a large one. The sampler counts the rest."""
        blocks = ceil_div(self.records, BLOCK_RECORDS) * self.is_suspect
        judged, invalid, example = 0, 0, ""
        for first in (
            k * blocks // min(blocks, JUDGED_BLOCKS) * BLOCK_RECORDS for k in range(min(blocks, JUDGED_BLOCKS))
        ):
            faults = find_faults(Block(self, first, min(BLOCK_RECORDS, self.records - first)).read())
            judged, invalid = judged + len(faults), invalid + int(np.count_nonzero(faults))
            if faults.any() and not example:
                index = np.flatnonzero(faults)[0]
                example = f"record {first + index}: {FAULTS[faults[index]]}"
        if 2 * invalid > judged:
            raise self.mostly_invalid(invalid, judged, example)

    def mostly_invalid(self, invalid: int, judged: int, example: str) -> TrainerError:
        return TrainerError(
            f"{self.path}: mostly invalid ({invalid:,} of {judged:,} records, such as {example}); "
            f"it is damaged, or not {self.format.title} but another trainer's format"
        )

    def require_unchanged(self, file: FileIO) -> None:
        """It may have grown, also by way of a longer copy, as rsync makes one."""
        status = os.fstat(file.fileno())
        if status.st_size < self.size:
            raise TrainerError(f"{self.path}: the file has become shorter since the run began")
        if (status.st_ino, status.st_mtime_ns, status.st_size) == (self.inode, self.modified_ns, self.size):
            return
        if zlib.crc32(b"".join(_probes(file, self.size))) != self.checksum:
            raise TrainerError(f"{self.path}: the file has been replaced or changed since the run began")
        if (status.st_ino != self.inode or status.st_size == self.size) and not self.was_rewritten:
            self.was_rewritten = True
            log.warning(f"{self.path}: the file has been replaced or touched; it looks the same, so the run goes on")

    def read_into(self, out: memoryview, offset: int) -> None:
        with file_errors(self.path, "read"), open_without_waiting(self.location) as file:
            file.seek(offset)
            count = file.readinto(out)
            self.require_unchanged(file)
        if count != out.nbytes:
            raise TrainerError(f"{self.path}: the file has been replaced or changed since the run began")


class Block(NamedTuple):
    """A block of Caissa's records."""

    file: DataFile
    first: int
    records: int

    @property
    def path(self) -> Path:
        return self.file.path

    def read_into(self, out: Records) -> None:
        self.file.read_into(out.data, self.first * RECORD.itemsize)

    def read(self) -> Records:
        records = np.empty((self.records, 4), np.int64)
        self.read_into(records)
        return records
