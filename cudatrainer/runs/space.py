"""The room that a run takes on the disk: pruning snapshots, and warning before it runs out."""

import re
import shutil
from pathlib import Path

from cudatrainer.nets.containers.sizes import file_size
from cudatrainer.optimizers import RULES
from cudatrainer.runs.folder import MILESTONE, RunFolder, milestone_of
from cudatrainer.runs.start import Start
from cudatrainer.settings import architecture_of
from cudatrainer.support.log import log

SPARE_BYTES = 1 << 16  # for the headers, the trailer and the tables


class Space:
    def __init__(self, start: Start, folder: RunFolder) -> None:
        self._settings, self._net_suffix, self._folder = start.settings, start.net_suffix, folder
        architecture = architecture_of(start.settings)
        averages = start.settings.average_from is not None
        copies = 3 + RULES[start.settings.optimizer].looks_ahead + averages
        floats = copies * sum(tensor.size for tensor in architecture.topology.tensors)
        self._save_bytes = 4 * floats + (1 + averages) * file_size(architecture) + SPARE_BYTES
        self._has_warned = False

    def _surplus(self, newest: int) -> list[Path]:
        """The snapshots that --keepCheckpoints does not keep, once there is one at `newest`."""
        if not (keep := self._settings.keep_checkpoints):
            return []
        paths = self._folder.files(rf"{MILESTONE}(\.ckpt|{re.escape(self._net_suffix)})")
        snapshots = {path: milestone_of(path) or 0 for path in paths if path.is_file()}
        # A net without its checkpoint is left from a save that failed, and must not take the place of a whole one.
        whole = {milestone for path, milestone in snapshots.items() if path.suffix == ".ckpt" and milestone < newest}
        oldest_kept = sorted({*whole, newest})[-keep:][0]
        return [path for path, milestone in snapshots.items() if milestone < oldest_kept]

    def _needed(self, is_snapshot: bool) -> int:
        """A file that is replaced takes its room twice for a moment."""
        missing = sum(not self._folder.file(name).exists() for name in (".ckpt", "-best.ckpt"))
        return self._save_bytes * (min(2 + missing, 3) if is_snapshot else 1)

    def _free(self, without: list[Path]) -> int:
        return shutil.disk_usage(self._folder.path).free + sum(path.stat().st_size for path in without)

    def _expendable(self, milestone: int) -> list[Path]:
        """The surplus, if it can go before the save: the latest checkpoint must be there to fall back on."""
        return self._surplus(milestone) if self._folder.file(".ckpt") in self._folder.summaries() else []

    def make_room(self, milestone: int) -> None:
        """Prunes before a snapshot, if that is what makes it fit."""
        if self._free([]) < self._needed(True) <= self._free(expendable := self._expendable(milestone)):
            self._folder.prune(expendable)

    def prune(self, newest: int) -> None:
        """The latest and the best have files of their own, so they stay."""
        self._folder.prune(self._surplus(newest))

    def warn_if_short(self, positions: int) -> None:
        interval, stop_at = self._settings.checkpoint_interval, self._settings.stop_at
        milestone = positions - positions % interval + interval
        is_snapshot = stop_at is None or milestone < stop_at + self._settings.iteration_size
        needed, free = self._needed(is_snapshot), self._free([])
        if self._has_warned or needed <= free or (is_snapshot and needed <= self._free(self._expendable(milestone))):
            return
        self._has_warned, kind = True, "snapshot" if is_snapshot else "save"
        log.warning(
            f"{self._folder.path}: the disk has {free / 1e6:,.0f} MB free, and the next {kind} "
            f"needs {needed / 1e6:,.0f} MB. Free some space, or the run ends there"
        )
