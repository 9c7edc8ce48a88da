"""The files of a data set, seen as one sequence of blocks. No file stays open."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudatrainer.board.records import FAULTS, RECORD, Records, as_words, find_faults
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.log import log
from kernels.spec import ceil_div

EXTENSIONS = (".dat", ".bin")
BLOCK_RECORDS = 4096
PROBE_BYTES = 256 * RECORD.itemsize
FOLDER_PROBES = 16


class Block(NamedTuple):
    path: Path
    first: int
    records: int

    def read_into(self, out: Records) -> None:
        with file_errors(self.path, "read"), open(self.path, "rb", buffering=0) as file:
            if os.preadv(file.fileno(), [out.data], self.first * RECORD.itemsize) != self.records * RECORD.itemsize:
                raise TrainerError(f"{self.path}: the file has become shorter since the run began")

    def read(self) -> Records:
        records = np.empty((self.records, 4), np.int64)
        self.read_into(records)
        return records


def _refuse_if_foreign(files: Iterable[Path], to_convert: Path) -> None:
    from cudatrainer.dataset.importers.detect import conversion_advice  # a run on good data needs no importer

    for path in files:
        if advice := conversion_advice(path, to_convert):
            raise TrainerError(advice)


def list_data_files(path: Path) -> list[Path]:
    """A folder's .dat and .bin files by name, or the one file that `path` is."""
    with file_errors(path, "read the data folder"):
        if path.is_file():
            return [path]
        named = [p for p in path.iterdir() if p.suffix.lower() in EXTENSIONS and not p.name.startswith(".")]
        files = sorted(p for p in named if not p.is_dir())
        others = [] if files else sorted(p for p in path.iterdir() if p.is_file() and p.suffix.lower() != ".md")
    if not files:
        _refuse_if_foreign(others[:FOLDER_PROBES], path)
        raise TrainerError(f"{path}: the data folder has no .dat or .bin files")
    return files


def _check_is_training_data(path: Path, head: bytes) -> None:
    is_text = all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head.removeprefix(b"\xef\xbb\xbf"))
    faults = find_faults(as_words(np.frombuffer(head, RECORD, len(head) // RECORD.itemsize).copy()))
    invalid = np.flatnonzero(faults)
    if (head and is_text) or 2 * len(invalid) > len(faults):
        _refuse_if_foreign([path], path)
        if is_text:
            raise TrainerError(f"{path}: this is text, not Caissa's 32-byte training records")
        raise TrainerError(
            f"{path}: not Caissa's training records ({len(invalid)} of the first {len(faults)} are invalid, "
            f"such as record {invalid[0]}: {FAULTS[faults[invalid[0]]]}); it may be another trainer's format"
        )


class DataSet:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = tuple(paths)
        self.files = [file for path in self.paths for file in list_data_files(path)]
        self.sizes: list[int] = []
        digest = hashlib.sha256()
        for path in self.files:
            with file_errors(path, "read"):
                size = path.stat().st_size
                if not path.is_file():
                    raise TrainerError(f"{path}: not a regular file")
                with open(path, "rb") as file:
                    head = file.read(PROBE_BYTES)
            _check_is_training_data(path, head)
            if size == 0:
                log.warning(f"{path}: the file is empty")
            elif stray := size % RECORD.itemsize:
                log.warning(f"{path}: skipping 1 partial record ({stray} bytes) at the end")
            self.sizes.append(size)
            digest.update(size.to_bytes(8, "little") + head)
        self._counts = [size // RECORD.itemsize for size in self.sizes]
        self._first_blocks = [0, *itertools.accumulate(ceil_div(n, BLOCK_RECORDS) for n in self._counts)]
        self.records, self.blocks = sum(self._counts), self._first_blocks[-1]
        if not self.records:
            raise TrainerError(f"{self}: the data files hold no records")
        # Tells one data set from another, wherever it lies.
        self.fingerprint = f"{len(self.files)}:{sum(self.sizes)}:{digest.hexdigest()[:12]}"

    def __str__(self) -> str:
        return ", ".join(map(os.fspath, self.paths))

    def block(self, index: int) -> Block:
        file = bisect.bisect_right(self._first_blocks, index) - 1
        first = (index - self._first_blocks[file]) * BLOCK_RECORDS
        return Block(self.files[file], first, min(BLOCK_RECORDS, self._counts[file] - first))

    def spans(self, length: int) -> Iterator[Block]:
        """Every record, in order, in blocks of up to `length`."""
        for path, count in zip(self.files, self._counts, strict=True):
            yield from (Block(path, first, min(length, count - first)) for first in range(0, count, length))
