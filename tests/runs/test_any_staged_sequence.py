"""Random sequences of commands and accidents on a recipe of stages, alone or in a sweep."""

import functools
import itertools
import multiprocessing
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tests.searching import search  # isort: split

from hypothesis import strategies as draw
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.support import assert_refused, command, contents, sample_records

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.*fork")]

RECORDS = sample_records(24000)
SHARED = {"arch": "bullet-simple", "recipe": "auto", "accumulatorSize": 32, "batchSize": 256, "threads": 1}
SHARED |= {"positionsPerIteration": 1024, "validationPositions": 256, "saveEvery": 0}
STAGES = [{"trainingLength": "2K"}, {"trainingLength": "2K", "startFrom": "net"}, {"trainingLength": "3K"}]


class Project:
    """Each stage has data of its own, which is large enough for a part to be held out."""

    def __init__(self, is_a_sweep):
        self.root, self.is_a_sweep = Path(tempfile.mkdtemp()), is_a_sweep
        self.data = [self.root / f"{number}.dat" for number in range(len(STAGES))]
        for number, path in enumerate(self.data):
            RECORDS[6000 * number :][:12000].tofile(path)
        run = self.root / "out/seed=1" if is_a_sweep else self.root / "out"
        self.stages = [run / f"stage{number + 1}" for number in range(len(STAGES))]

    def give(self, *flags, **changes):
        stages = [own | {"data": str(path)} for own, path in zip(STAGES, self.data, strict=True)]
        settings, name, file = SHARED | changes | {"stages": stages}, str(self.root / "out"), self.root / "file.yaml"
        if not self.is_a_sweep:
            file.write_text(yaml.safe_dump(settings | {"name": name, "seed": 1, "device": "cpu"}))
            return command("trainCudaNetwork", "--config", file, *flags)
        file.write_text(yaml.safe_dump({"name": name, "settings": settings, "seeds": [1], "devices": ["cpu"]}))
        with mock.patch("multiprocessing.get_context", return_value=multiprocessing.get_context("fork")):
            return command("sweep", file)  # a fork has the kernels loaded

    def net(self):
        return (self.stages[-1] / "stage3.bin").read_bytes()

    def files(self):
        return {path: path.read_bytes() for path in (self.root / "out").rglob("*") if path.is_file()}


@functools.cache
def unbroken_net():
    project = Project(is_a_sweep=False)
    assert project.give().status == 0
    net = project.net()
    shutil.rmtree(project.root)
    return net


class Stages(RuleBasedStateMachine):
    @initialize(is_a_sweep=draw.booleans())
    def begin(self, is_a_sweep):
        self.expected, self.project, self.finished = unbroken_net(), Project(is_a_sweep), {}

    def teardown(self):
        if hasattr(self, "project"):
            outcome = self.project.give()
            assert outcome.status == 0 and self.project.net() == self.expected, outcome
            self.finished_stages_stay()
            shutil.rmtree(self.project.root)

    def followed(self):
        """The numbers, from 0, of the stages after which another has a checkpoint."""
        saved = [number for number, folder in enumerate(self.project.stages) if any(folder.glob("*.ckpt"))]
        return range(max(saved, default=0))

    @rule(iterations=draw.integers(0, 3))
    def repeat(self, iterations):
        if not self.project.is_a_sweep:  # a sweep has no way to stop early but a kill
            assert (outcome := self.project.give("--iterations", iterations)).status == 0, outcome

    @rule(operation=draw.integers(0, 16))
    def kill(self, operation):
        calls, real = itertools.count(), os.replace

        def deadly(*names):
            return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == operation else real(*names)

        if (child := os.fork()) == 0:
            try:
                signal.alarm(120)
                with mock.patch("os.replace", deadly):
                    self.project.give()
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)

    @rule(change=draw.sampled_from([{"LR": 0.002}, {"beta1": 0.5}, {"recipe": "bullet"}]))
    def change_a_setting(self, change):
        if any((self.project.root / "out").rglob("*settings.txt")):
            before = self.project.files()
            assert_refused(self.project.give(**change), "->")
            assert self.project.files() == before

    @rule(which=draw.integers(0, 1), what=draw.sampled_from(["data", "checkpoint", "folder"]))
    def tidy_up(self, which, what):
        if which in self.followed():
            folder = self.project.stages[which]
            for path in {"data": [self.project.data[which]], "checkpoint": folder.glob("*.ckpt")}.get(what, []):
                path.unlink(missing_ok=True)
            if what == "folder":
                shutil.rmtree(folder, ignore_errors=True)
            self.finished.pop(folder, None)

    @invariant()
    def finished_stages_stay(self):
        for folder in map(self.project.stages.__getitem__, self.followed()):
            now = contents(folder) if folder.exists() else None
            assert self.finished.setdefault(folder, now) == now


TestStages = Stages.TestCase
TestStages.settings = search(examples=8, stateful_step_count=8)
