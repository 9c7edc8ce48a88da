"""The `key=value` record of how each process of a run was set up."""

import itertools
import math
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numba

from cudatrainer import __version__
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats.atomic import atomic_write
from cudatrainer.runs.folder import SETTINGS_FILES, RunFolder
from cudatrainer.runs.state import as_text
from cudatrainer.settings import OPTIONS, Kind, Settings
from cudatrainer.values import billions

# Caissa's keys come first, in its order.
CAISSA_KEYS = (
    "command started build device threads name net resume restartSchedule startPositions iterations seed LR endLR "
    "trainingLength startLambda endLambda batchSize beta1 beta2 ftDecay outputSubnetDecay bucketLeak "
    "freezeFeatureTransformer reviveDeadNeurons warmupIterations positionsPerIteration validationPositions "
    "checkpointInterval dataPath dataFiles dataBytes decisiveSkip pieceCountTarget hmcSkipFrom20 pieceCountKeepProb"
)


def _resume_names(folder: RunFolder, positions: int) -> Iterator[Path]:
    """With ever more decimals, and then numbered."""
    for digits in range(9, -1, -1):
        yield folder.file(f"-settings-resume-{billions(positions - positions % 10**digits)}.txt")
    for number in itertools.count(2):
        yield folder.file(f"-settings-resume-{billions(positions)}-{number}.txt")


def write_settings_file(folder: RunFolder, settings: Settings, resumed: bool, facts: dict[str, Any]) -> None:
    """`facts` adds to the settings, or overrides them with what the run made of them."""
    entries = {option.flag: getattr(settings, name) for name, option in OPTIONS.items()}
    entries |= {
        "command": shlex.join(sys.argv),
        "started": f"{datetime.now():%Y-%m-%d %H:%M:%S}",
        "build": f"cudatrainer {__version__}, numba {numba.__version__}",
        "outputSubnetDecay": 0,
        "positionsPerIteration": settings.iteration_size,
        "dataPath": settings.data,
    } | facts
    del entries["data"]
    keys = dict.fromkeys([*(key for key in CAISSA_KEYS.split() if key in entries), *entries])
    text = "".join(f"{key}={' '.join(as_text(entries[key]).splitlines())}\n" for key in keys)
    first = [] if resumed else [folder.file("-settings.txt")]
    names = itertools.chain(first, _resume_names(folder, facts["startPositions"]))
    with atomic_write(next(path for path in names if not path.exists())) as file:
        file.write(text.encode(errors="surrogateescape"))


def read_settings_files(folder: RunFolder) -> list[dict[str, str]]:
    """Oldest first."""
    records = []
    for path in sorted(folder.files(SETTINGS_FILES), key=lambda path: path.lstat().st_mtime_ns):
        with file_errors(path, "read"):
            lines = path.read_text("utf-8-sig", errors="replace").splitlines()
        records.append({key: value for key, _, value in (line.partition("=") for line in lines)})
    return records


def departures(settings: Settings, checkpoint: Path) -> list[str]:
    """How the recipe differs from the last one on record beside a checkpoint, as in a folder of Caissa's."""
    found = []
    with suppress(TrainerError, IndexError):
        recorded = read_settings_files(RunFolder(checkpoint.parent))[-1]
        for name, option in OPTIONS.items():
            with suppress(KeyError, ValueError, TypeError):
                old, new = option.parse(recorded[option.flag]), getattr(settings, name)
                if option.kind == Kind.RECIPE and not math.isclose(old, new, rel_tol=1e-5):
                    found.append(f"{option.flag} {as_text(old)} -> {as_text(new)}")
    return found
