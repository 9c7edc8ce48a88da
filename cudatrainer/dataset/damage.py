"""What a run finds wrong in its data as it reads on."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from cudatrainer.dataset.data_file import DataFile
from cudatrainer.support.log import log


class Damage(NamedTuple):
    """The invalid records, chunks or games in one part of a file. If there are none, the file ends within one."""

    file: DataFile
    part: int
    units: int
    first_place: str
    first_fault: str


class DamageReport:
    """Counts each once, however often it is read, and warns once for each file."""

    def __init__(self) -> None:
        self._seen: set[tuple[DataFile, int]] = set()
        self.by_file: Counter[tuple[Path, str]] = Counter()  # and its unit
        self._by_reading: Counter[DataFile] = Counter()  # one path may be given twice

    def add(self, damage: Damage) -> None:
        file, part, units, place, fault = damage
        if (file, part) in self._seen:
            return
        self._seen.add((file, part))
        if not units:
            log.warning(f"{file.path}: the file is cut short; using the whole positions before that")
            return
        if (key := (file.path, file.format.unit)) not in self.by_file:
            log.warning(f"{file.path}: skipping invalid {file.format.unit}s, such as that at {place} ({fault})")
        self.by_file[key] += units
        self._by_reading[file] += units
        if file.format.has_records and 2 * self._by_reading[file] > file.records:
            raise file.mostly_invalid(self._by_reading[file], file.records, f"{place}: {fault}")
