"""Random sequences of commands and accidents on one run. tests/README.md says how to search for longer."""

import itertools
import os
import resource
import shutil
import signal
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import pytest

from tests.searching import search  # isort: split

from hypothesis import strategies as draw
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from cudatrainer.formats.exchange import read_any
from cudatrainer.nets.presets import PRESETS
from cudatrainer.runs.folder import RunFolder, milestone_of
from cudatrainer.runs.iterations import Iterations
from cudatrainer.runs.loading import load_packed
from tests.support import assert_refused, before_step, command, contents, read_table, sample_records, train_arguments

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.*fork")]

ITERATION = 4096
RECORDS = sample_records(40000)
ARCH = "bullet-simple"  # it has the smallest files, and an iteration is one burst
ITERATIONS, FEW = draw.integers(0, 4), draw.integers(0, 3)


def weights_of(path):
    return zlib.crc32(b"".join(array.tobytes() for array in read_any(path).model.weights.values()))


def raise_interrupt():
    raise KeyboardInterrupt


class OneRun(RuleBasedStateMachine):
    """No rule has a precondition: what a kill leaves depends on timing, and what hypothesis may draw must not."""

    @initialize(
        overwrite=draw.booleans(),
        keep=draw.sampled_from([None, 1, 2]),
        best_by=draw.sampled_from(["train_rmse", "val_rmse"]),
        saves_often=draw.booleans(),
    )
    def begin(self, overwrite, keep, best_by, saves_often):
        self.root = Path(tempfile.mkdtemp())
        self.data, self.run, self.keep = self.root / "data", self.root / "run", keep
        self.data.mkdir()
        self.run.mkdir()
        (self.run / "run-notes.txt").write_text("mine")
        for number in range(2):
            RECORDS[3000 * number : 3000 * (number + 1)].tofile(self.data / f"{number}.dat")
        self.flags = {
            "arch": ARCH,
            "recipe": "caissa",  # under which a run has no end
            "data": self.data,
            "positionsPerIteration": ITERATION,
            "threads": 1,
            "bestBy": best_by,
        }
        self.flags |= {"checkpointInterval": 2 * ITERATION, "detailsInterval": ITERATION, "keepCheckpoints": keep}
        self.flags |= {"overwrite": overwrite or None, "saveEvery": 0 if saves_often else 30}
        self.furthest, self.snapshots = 0, {}

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)

    def checkpoints(self):
        return {path: read_any(path) for path in self.run.glob("*.ckpt")}

    def positions(self):
        return max((each.positions for each in self.checkpoints().values()), default=0)

    def give(self, **flags):
        """Gives the command, and checks that every iteration which ended is saved, and that the tables agree."""
        ended, train_one = [self.positions()], Iterations.train_one

        def counted(*arguments):
            ended.append((iteration := train_one(*arguments)).positions)
            return iteration

        with mock.patch.object(Iterations, "train_one", counted):
            outcome = command(*train_arguments(self.run, **self.flags | flags))
        assert self.positions() == max(ended), outcome
        if outcome.status == 0 and self.checkpoints():
            self.check_tables()
        return outcome

    def check_tables(self):
        progress, weights, tests = (
            read_table(self.run / f"run-{n}.tsv") for n in ("progress", "weights", "test-positions")
        )
        for rows, key in ((progress, "positions"), (weights, "layer"), (tests, "index")):
            assert all(None not in row and None not in row.values() for row in rows)
            places = [int(row["positions"]) for row in rows]
            assert places == sorted(places) and max(places, default=0) <= self.positions()
            assert len({(row["positions"], row[key]) for row in rows}) == len(rows)
        highest = {int(row["positions"]): float(row["w_max"]) for row in weights if row["layer"] == "FT"}
        for checkpoint in self.checkpoints().values():
            if checkpoint.positions in highest:
                assert highest[checkpoint.positions] == pytest.approx(checkpoint.model.weights["FT weights"].max())

    def in_another_process(self, prepare, **flags):
        if (child := os.fork()) == 0:
            status = 99
            try:
                signal.alarm(120)
                with prepare():
                    status = command(*train_arguments(self.run, **self.flags | flags)).status
            finally:
                os._exit(status)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    @rule(iterations=ITERATIONS)
    def repeat(self, iterations):
        before = self.positions()
        outcome = self.give(iterations=iterations)
        assert outcome.status == 0 and self.positions() == before + iterations * ITERATION, outcome

    @rule(step=FEW, is_polite=draw.booleans())
    def stop(self, step, is_polite):
        before = self.positions()
        with before_step(step, (lambda: signal.raise_signal(signal.SIGTERM)) if is_polite else raise_interrupt):
            self.give(iterations=9)
        assert self.positions() == before + (step + is_polite) * ITERATION

    @rule(operation=draw.integers(0, 40), iterations=ITERATIONS)
    def kill(self, operation, iterations):
        calls = itertools.count()

        def deadly(real):
            return lambda *arguments: (
                os.kill(os.getpid(), signal.SIGKILL) if next(calls) == operation else real(*arguments)
            )

        def prepare():
            return mock.patch.multiple(os, **{name: deadly(getattr(os, name)) for name in ("fsync", "replace")})

        assert self.in_another_process(prepare, iterations=iterations) in (0, -signal.SIGKILL)

    @rule(step=FEW, room=draw.sampled_from([0, 300, 2000, 100_000]))
    def fill_the_disk(self, step, room):
        def prepare():
            return before_step(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))

        assert self.in_another_process(prepare, iterations=5) == 1

    @rule(number=FEW, size=draw.sampled_from([1, 32, 32 * 2000]))
    def append_data(self, number, size):
        with open(path := self.data / f"{number}.dat", "ab") as file:
            file.write(RECORDS[3000 * number :].tobytes()[path.stat().st_size :][:size])

    def spare_files(self):
        """All but one that is large enough to train on."""
        return sorted(self.data.iterdir(), key=lambda path: path.stat().st_size)[:-1]

    @rule(step=draw.none() | FEW)
    def remove_data(self, step):
        if not (path := next(iter(self.spare_files()), None)):
            return
        if step is not None:
            with before_step(step, path.unlink):
                if (outcome := self.give(iterations=16)).status:
                    assert_refused(outcome, path)
        path.unlink(missing_ok=True)

    @rule(change=draw.sampled_from([{"LR": 0.002}, {"seed": 7}, {"startLambda": 0.5}]), iterations=ITERATIONS)
    def change_an_option(self, change, iterations):
        if not self.checkpoints():
            return
        before = contents(self.run)
        assert_refused(self.give(batchSize=128, overwrite=None, iterations=1), "--overwrite")
        assert contents(self.run) == before
        assert self.give(**change, resume="auto", iterations=iterations).status == 0

    @rule(which=FEW, iterations=ITERATIONS)
    def roll_back(self, which, iterations):
        if not self.snapshots:
            return
        before, snapshot = contents(self.run), sorted(self.snapshots)[which % len(self.snapshots)]
        if (outcome := self.give(resume=snapshot, overwrite=None, iterations=iterations)).status:
            assert_refused(outcome, "--overwrite")
            assert contents(self.run) == before

    @rule(which=FEW)
    def roll_back_by_hand(self, which):
        if not self.snapshots:
            return
        before, latest = contents(self.run), self.run / "run.ckpt"
        shutil.copy(sorted(self.snapshots)[which % len(self.snapshots)], latest)
        assert {name for name, crc in contents(self.run).items() if crc != before.get(name)} <= {latest.name}
        self.furthest = self.positions()

    @invariant()
    def nothing_is_lost(self):
        assert self.positions() >= self.furthest
        self.furthest = self.positions()
        assert (self.run / "run-notes.txt").read_text() == "mine"
        assert all(load_packed(path, PRESETS[ARCH]) for path in self.run.glob("*.bin"))
        assert all(path.stat().st_nlink == 1 for path in RunFolder(self.run).files())
        now = {path: weights_of(path) for path in self.checkpoints() if milestone_of(path)}
        for path, weights in self.snapshots.items():
            newer = sum(milestone_of(other) > milestone_of(path) for other in now)
            assert now.get(path) == weights or (path not in now and self.keep and newer >= self.keep), path
        self.snapshots = now


TestOneRun = OneRun.TestCase
TestOneRun.settings = search(examples=10, stateful_step_count=12)
