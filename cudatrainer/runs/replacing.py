"""Which of a folder's files a start would replace. It needs --overwrite for those."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.nets.containers import NET_SUFFIXES
from cudatrainer.runs.folder import CHECKPOINTS, RunFolder
from cudatrainer.runs.identity import FINGERPRINT_KEYS, Identity, differences
from cudatrainer.runs.settings_file import has_paths_of, read_settings_files
from cudatrainer.runs.start import Fresh, Replacement, Replay, Resume
from cudatrainer.runs.state import RunState
from cudatrainer.settings import Settings

Leading: TypeAlias = tuple[Path, Checkpoint] | None  # the folder's furthest valid checkpoint
RunIdRule: TypeAlias = Callable[[Identity], str]  # the id that a start would have had with other fingerprints


def is_of_this_run(record: Identity, settings: Settings, run_id_with: RunIdRule) -> bool:
    """The record comes from a settings file. The data may have grown since."""
    as_it_was = {key: record.get(key, "") for key in FINGERPRINT_KEYS} if has_paths_of(record, settings) else {}
    return record.get("run") in (run_id_with({}), run_id_with(as_it_was))


def other_runs_files(
    folder: RunFolder, leading: Leading, start: Fresh | Resume, options: Identity, run_id_with: RunIdRule
) -> Replacement | None:
    """Every output, unless they are this run's from before its first checkpoint."""
    records, old, suffixes = read_settings_files(folder), {}, {".pnn", start.net_suffix}
    is_same_run = not leading and any(is_of_this_run(record, start.settings, run_id_with) for record in records)
    if is_same_run and not (isinstance(start, Fresh) and folder.files(CHECKPOINTS)):
        return None
    if records:
        old = records[-1] | {"warmupIterations": options["warmupIterations"]}  # on record is what the run made of it
    if leading:
        path, checkpoint = leading
        suffixes.add(checkpoint.model.architecture.layout.suffix)
        old = old if checkpoint.run is None else RunState.from_trailer(path, checkpoint.run).identity()
    if is_same_run:
        found = "this run, but none of its checkpoints is valid"
    else:
        found = f"a different run ({'; '.join(differences(old, options)) or 'begun by another command'})"
    continuing = ", --resume auto to continue that run" if leading else ""
    refusal = f"{folder.path} holds {found}. Use another --name{continuing}, or --overwrite to replace it"
    # A .bin or an .nnue may be the user's own, unless one of the two runs writes such nets.
    others = set(NET_SUFFIXES) - suffixes
    return Replacement([path for path in folder.files() if path.suffix not in others], refusal)


def going_back(folder: RunFolder, leading: Leading, start: Resume, changes: list[str]) -> Resume | Replay:
    """Behind the folder's furthest checkpoint it is a replay. With another recipe, the rest is in the way."""
    if not leading or leading[1].positions <= start.positions:
        return start
    path, positions = leading[0], leading[1].positions
    if not changes:
        return start.as_replay(path, positions)
    later = [p for p, summary in folder.summaries().items() if summary.positions > start.positions]
    refusal = (
        f"{folder.path} has trained on to {positions:,} positions, and this would be a different run from "
        f"{start.positions:,} on ({'; '.join(changes)}). Use another --name, --resume auto to continue that run, "
        "or --overwrite to replace its later files"
    )
    files = [p.with_suffix(extension) for p in later for extension in (start.net_suffix, ".ckpt")]
    return replace(start, replaces=Replacement(files, refusal))
