"""The `key=value` record of how each process of a run was set up."""

import itertools
import math
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.runs.folder import SETTINGS_FILES, RunFolder
from cudatrainer.runs.identity import architecture_name, as_text, differences
from cudatrainer.settings import OPTIONS, Kind, Settings, architecture_of
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.text import printable, read_text
from cudatrainer.support.values import billions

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


def entries_of(settings: Settings) -> dict[str, object]:
    """By the file's keys, which are the flags but for two of Caissa's."""
    entries = {option.flag: getattr(settings, name) for name, option in OPTIONS.items()}
    entries["arch"] = architecture_name(settings)
    entries["evalScale"] = f"{architecture_of(settings).eval_scale:.6g}"
    entries["dataPath"] = entries.pop("data")
    entries["frozenVariantsMask"] = sum(1 << variant for variant in entries.pop("frozenVariants"))
    return entries


def write_settings_file(
    folder: RunFolder, settings: Settings, positions: int, is_fresh: bool, facts: dict[str, object]
) -> None:
    """`facts` adds to the settings, or overrides them with what the run made of them."""
    entries = (
        entries_of(settings)
        | {
            "command": shlex.join(sys.argv),
            "started": f"{datetime.now():%Y-%m-%d %H:%M:%S}",
            "outputSubnetDecay": 0,
            "positionsPerIteration": settings.iteration_size,
            "startPositions": positions,
        }
        | facts
    )
    keys = dict.fromkeys([*(key for key in CAISSA_KEYS.split() if key in entries), *entries])
    text = "".join(f"{key}={' '.join(as_text(entries[key]).splitlines())}\n" for key in keys)
    first = [folder.file("-settings.txt")] if is_fresh else []
    names = itertools.chain(first, _resume_names(folder, positions))
    with atomic_write(next(path for path in names if not path.exists())) as file:
        file.write(text.encode(errors="backslashreplace"))


def _unquoted(text: str) -> str:
    """A spreadsheet quotes a line or a value that holds a comma."""
    text = " ".join(text.split())
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def read_settings_file(path: Path) -> dict[str, str]:
    """Ours or Caissa's, also after a trip through an editor or a spreadsheet."""
    entries = {}
    for line in read_text(path).split("\n"):
        key, equals, value = _unquoted(line).partition("=")
        if equals and not key.startswith(("#", ";")):
            entries[printable(key.strip())] = printable(_unquoted(value))
    return entries


def read_settings_files(folder: RunFolder) -> list[dict[str, str]]:
    """Oldest first. They only help to recognise a run, so one that is damaged is passed over."""
    records = []
    for path in sorted(folder.files(SETTINGS_FILES), key=lambda path: path.lstat().st_mtime_ns):
        with suppress(TrainerError):
            records.append(read_settings_file(path))
    return records


def departures(settings: Settings, checkpoint: Path) -> list[str]:
    """How the recipe differs from the last one on record beside a checkpoint, as in a folder of Caissa's."""
    found = []
    with suppress(TrainerError, IndexError):
        recorded = read_settings_files(RunFolder(checkpoint.parent))[-1]
        if (mask := recorded.get("frozenVariantsMask", "")).isdecimal() and len(mask) < 20:
            frozen = tuple(variant for variant in range(int(mask).bit_length()) if (int(mask) >> variant) & 1)
            found += differences(
                {"frozenVariants": as_text(frozen)}, {"frozenVariants": as_text(settings.frozen_variants)}
            )
        for name, option in OPTIONS.items():
            with suppress(KeyError, ValueError, TypeError):
                old, new = option.parse(recorded[option.flag]), getattr(settings, name)
                if option.kind == Kind.RECIPE and not math.isclose(old, new, rel_tol=1e-5):
                    found.append(f"{option.flag} {as_text(old)} -> {as_text(new)}")
    return found
