"""Any training file as ranges of bytes, each of which can be read alone. That needs no index.

A range owns the chunks or games that begin in it. Its reader looks for the first of those, and reads on beyond the
range to finish the last.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudatrainer.dataset.damage import Damage
from cudatrainer.dataset.data_file import DataFile
from cudatrainer.dataset.importers import binpack, viriformat
from cudatrainer.dataset.importers.entries import ENTRY, Entries
from cudatrainer.dataset.importers.normalise import marking_zero_placeholders
from cudatrainer.dataset.importers.readers import BINARY_READERS
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from kernels.spec import ceil_div

RANGE_BYTES = 160 * 6600  # whole records of 32 and of 40 bytes, and about one chunk of binpack
READ_BYTES = 1 << 18
READERS_OF_GAMES = {"binpack": binpack, "viri": viriformat}


def games_buffer() -> Entries:
    """Any reader of games can decode into it. Only what it uses takes memory."""
    return np.empty(binpack.BUFFER_ENTRIES, ENTRY)


class ByteRange(NamedTuple):
    file: DataFile
    start: int
    end: int

    def _open(self, start: int, end: int) -> Source:
        def pieces() -> Iterator[memoryview]:
            for at in range(start, end, READ_BYTES):
                piece = memoryview(bytearray(min(READ_BYTES, end - at)))
                self.file.read_into(piece, at)
                yield piece

        return Source(self.file.path, pieces(), start)

    def entries(self, damage: list[Damage], buffer: Entries | None = None) -> Iterator[Entries]:
        """Each block may be overwritten by the next. At the end, it adds what was wrong to `damage`."""
        format = self.file.format
        tally = Tally(self.file.path, format.unit, is_quiet=True)
        if reader := READERS_OF_GAMES.get(format.name):
            source = self._open(max(self.start - reader.LOOK_BACK, 0), self.file.size)
            if self.start:
                reader.find_next(source, self.end)
            blocks = reader.read(source, tally, self.end, buffer)
        else:
            blocks = BINARY_READERS[format.name](self._open(self.start, self.end), tally)
        yield from marking_zero_placeholders(blocks) if format.is_stockfishs else blocks
        if tally.bad or (tally.is_cut and reader):
            damage.append(Damage(self.file, self.start, tally.bad, *tally.first_fault))


class Ranges:
    def __init__(self, files: list[DataFile]) -> None:
        self._files, self.positions = files, sum(file.records for file in files)
        self._firsts = [0, *itertools.accumulate(ceil_div(file.size, RANGE_BYTES) for file in files)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> ByteRange:
        number = bisect.bisect_right(self._firsts, index) - 1
        file, start = self._files[number], (index - self._firsts[number]) * RANGE_BYTES
        return ByteRange(file, start, min(start + RANGE_BYTES, file.size))
