"""The `key=value` record of how each process of a run was set up."""

import itertools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.runs.folder import SETTINGS_FILES, RunFolder
from cudatrainer.runs.identity import architecture_name, as_text
from cudatrainer.runs.terms import Terms
from cudatrainer.settings import OPTIONS, Kind, Settings, architecture_of
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.platforms import join_command
from cudatrainer.support.text import printable, read_text
from cudatrainer.support.values import billions
from kernels.limits import MAX_OUTPUT_BUCKETS

# Caissa's keys come first, in its order.
CAISSA_KEYS = (
    "command started build device threads name net resume restartSchedule startPositions iterations seed LR endLR "
    "trainingLength startLambda endLambda batchSize beta1 beta2 ftDecay outputSubnetDecay bucketLeak "
    "freezeFeatureTransformer reviveDeadNeurons warmupIterations positionsPerIteration validationPositions "
    "checkpointInterval dataPath dataFiles dataBytes decisiveSkip pieceCountTarget hmcSkipFrom20 pieceCountKeepProb"
)
TERMS_KEY, WORTH_KEY = "terms", "validationError"
PATH_KEYS = {"data": "dataPath", "validation_data": "validationData"}
# The file has what the run made of these, or the weights decide them.
NOT_AS_ASKED = "warmup_iterations", "arch", "accumulator_size", "validation_data"


def _resume_names(folder: RunFolder, positions: int) -> Iterator[Path]:
    """File names to try in turn: 2B, 2.1B, 2.14B, then with -2, -3."""
    for digits in range(9, -1, -1):
        yield folder.file(f"-settings-resume-{billions(positions - positions % 10**digits)}.txt")
    for number in itertools.count(2):
        yield folder.file(f"-settings-resume-{billions(positions)}-{number}.txt")


def entries_of(settings: Settings) -> dict[str, object]:
    """The settings under the file's keys, which are the flags but for two of Caissa's."""
    entries = {option.flag: getattr(settings, name) for name, option in OPTIONS.items()}
    entries["arch"], entries["netArch"] = architecture_name(settings), architecture_name(settings, "net_arch")
    entries["evalScale"] = f"{architecture_of(settings).eval_scale:.6g}"
    entries["dataPath"] = entries.pop("data")
    entries["frozenVariantsMask"] = sum(1 << output_bucket for output_bucket in entries.pop("frozenVariants"))
    return entries


def write_settings_file(
    folder: RunFolder, settings: Settings, positions: int, is_fresh: bool, facts: dict[str, object]
) -> None:
    """`facts` adds to the settings, or overrides them with what the run made of them."""
    entries = (
        entries_of(settings)
        | {
            "command": join_command(sys.argv),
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


def has_paths_of(record: dict[str, str], settings: Settings) -> bool:
    """Whether it names the same training and validation data, from this working folder."""

    def absolute(text: str) -> list[str]:
        return [os.path.abspath(place) for place in text.split(";") if place]

    pairs = ((record.get(key, ""), as_text(getattr(settings, name))) for name, key in PATH_KEYS.items())
    return all(absolute(recorded) == absolute(asked) for recorded, asked in pairs)


def terms_in(record: dict[str, str]) -> Terms | None:
    with suppress(TypeError, ValueError, KeyError, TrainerError):
        return Terms.from_json(json.loads(record[TERMS_KEY]))
    return None


def recipe_beside(checkpoint: Path) -> dict[str, object]:
    """The last recipe on record in the folder of a checkpoint that has no trailer, as Caissa's have none."""
    recipe: dict[str, object] = {}
    with suppress(TrainerError, IndexError):
        recorded = read_settings_files(RunFolder(checkpoint.parent))[-1]
        for name, option in OPTIONS.items():
            with suppress(KeyError, ValueError, TrainerError):
                if option.kind == Kind.RECIPE and name not in NOT_AS_ASKED and recorded[option.flag]:
                    value = option.parse(recorded[option.flag])
                    recipe[name] = float(f"{value:.7g}") if isinstance(value, float) else value  # from float32
        if (mask := recorded.get("frozenVariantsMask", "")).isdecimal() and int(mask[:20]) < 1 << MAX_OUTPUT_BUCKETS:
            recipe["frozen_variants"] = tuple(
                output_bucket for output_bucket in range(MAX_OUTPUT_BUCKETS) if int(mask) >> output_bucket & 1
            )
        for name, key in PATH_KEYS.items():
            if recorded.get(key) and all(map(os.path.exists, places := recorded[key].split(";"))):
                recipe[name] = tuple(places)
    return {name: value for name, value in recipe.items() if value != getattr(Settings(), name)}
