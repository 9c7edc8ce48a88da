"""The account that a reader keeps of one file: what was good, what was bad and where."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from cudatrainer.dataset.importers.entries import FAULTS, Bytes
from cudatrainer.errors import TrainerError
from cudatrainer.support.log import log

MOST_WARNINGS = 20


class Tally:
    def __init__(self, path: Path, unit: str, is_quiet: bool = False) -> None:
        self.path, self._unit, self._is_quiet = path, unit, is_quiet
        self.good = self.bad = 0  # in the format's unit: records, lines, games or chunks
        self.unlabelled = 0  # positions of games that have no score
        self.is_cut = False
        self.first_fault = "", ""  # its place and its reason

    def _report(self, text: str) -> None:
        if not self._is_quiet:
            log.warning(text)

    def remark(self, text: str) -> None:
        self._report(f"{self.path}: {text}")

    def reject(self, place: str, reason: str) -> None:
        self.bad += 1
        self.first_fault = self.first_fault if self.bad > 1 else (place, reason)
        if self.bad <= MOST_WARNINGS:
            self._report(f"{self.path}, {place}: skipping the {self._unit}: {reason}")

    def count(self, faults: Bytes, place: Callable[[int], str]) -> None:
        """Takes an index into FAULTS for each unit of a block."""
        bad = np.flatnonzero(faults)
        named = bad[: max(MOST_WARNINGS - self.bad, 0)]
        for index in named.tolist():
            self.reject(place(index), FAULTS[faults[index]])
        self.bad += len(bad) - len(named)
        self.good += len(faults) - len(bad)

    def cut(self, place: str) -> None:
        if not self.is_cut:
            self.remark(f"the file is cut short {place}; using the whole positions before that")
        self.is_cut = True

    def close(self, title: str) -> None:
        share = f"{self.bad:,} of {self.bad + self.good:,} {self._unit}s"
        if self.bad > self.good:
            raise TrainerError(f"{self.path}: as {title}, {share} are bad, such as {': '.join(self.first_fault)}")
        if self.bad > MOST_WARNINGS:
            self.remark(f"skipped {share} in all")
