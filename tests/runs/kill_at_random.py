"""Kills training runs with SIGKILL at random moments: `python -m tests.runs.kill_at_random [KILLS [SEED [DATA]]]`.

After each kill the same command is given again. Every run must end in the files of the unbroken run.
"""

import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.support import SAMPLE, contents, in_a_process, results, train_arguments

# Nearly all of this run's time goes into saving.
FLAGS = {"stopAt": 12 * 1024, "checkpointInterval": 2048, "detailsInterval": 1024, "saveEvery": 0, "bucketLeak": 0.2}


def _train(run, flags, kill_after=None):
    """Returns the seconds from the start of training to the end, or None if the process was killed first."""
    with in_a_process(*train_arguments(run, **FLAGS, **flags)) as process:
        next((line for line in process.stdout if line.startswith("Data:")), None)
        began = time.monotonic()
        if kill_after is not None:
            time.sleep(kill_after)
            process.kill()
        errors = process.communicate()[1]
    assert process.returncode in (0, -9), errors
    return None if process.returncode else time.monotonic() - began


def _outputs(run):
    progress, *details = results(run)
    nets = {name: digest for name, digest in contents(run).items() if not name.endswith((".txt", ".tsv"))}
    return progress, (nets, details)


def kill_at_random(folder, kills, seed, **flags):
    """Returns how many runs it took to use up the kills."""
    seconds = _train(folder / "whole" / "run", flags)
    all_progress, expected = _outputs(folder / "whole" / "run")
    run, chance, runs = folder / "killed" / "run", random.Random(seed), 0
    while left := kills:
        while kills and _train(run, flags, kill_after=chance.uniform(0, seconds / 2)) is None:
            kills -= 1
        if kills == left:  # the first run's time included compiling
            seconds /= 2
        _train(run, flags)
        progress, found = _outputs(run)
        assert found == expected
        assert progress == [row for row in all_progress if row in progress]
        shutil.rmtree(run)
        runs += 1
    return runs


if __name__ == "__main__":
    kills, seed, data = [*sys.argv[1:], *(100, 1, SAMPLE)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        runs = kill_at_random(Path(scratch), int(kills), int(seed), data=data)
        print(f"{kills} kills: all {runs} runs ended in the unbroken run's files")
