"""Which runs carry on from others, as the later stages of a recipe do. Each counts its own positions from 0."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cudatrainer.analysis.history import History, count_in
from cudatrainer.runs.folder import milestone_of


class Origin(NamedTuple):
    run: int
    positions: int  # as that run counts them


def _positions_when_read(earlier: History, later: History) -> int:
    """The earlier run may have been continued since the later one began."""
    began = later.processes[0].get("started", "")
    since = [count_in(each, "startPositions") for each in earlier.processes[1:] if each.get("started", "") > began]
    return min(since, default=max(int(sheet.positions.max(initial=0)) for sheet in earlier.tables.values()))


def _origin(run: History, runs: Sequence[History]) -> Origin | None:
    first = run.processes[0] if run.processes else {}
    source = Path(first.get("net") or first.get("resume", ""))
    # The recorded paths may be stale, so they only have to show that the two folders lay side by side.
    if count_in(first, "startPositions") or source.parent.parent.name != Path(first.get("name", "")).parent.name:
        return None
    for index, other in enumerate(runs):
        if other.stem != run.stem and other.stem.parent == run.stem.parent.parent / source.parent.name:
            if source.stem in (other.stem.name, f"{other.stem.name}-average"):
                return Origin(index, _positions_when_read(other, run))
            if milestone := milestone_of(source):
                return Origin(index, milestone)
    return None


def origins(runs: Sequence[History]) -> list[Origin | None]:
    """For each run, the one among these from whose net or checkpoint it began."""
    return [_origin(run, runs) for run in runs]


def head_starts(runs: Sequence[History]) -> list[int]:
    """For each run, the positions that its net had been trained on in the others."""
    links, starts = origins(runs), []
    for index, link in enumerate(links):
        seen, positions = {index}, 0
        while link and link.run not in seen:  # runs that were overwritten from each other form a circle
            seen.add(link.run)
            positions, link = positions + link.positions, links[link.run]
        starts.append(positions)
    return starts


def last_stages(runs: Sequence[History]) -> list[History]:
    continued = {link.run for link in origins(runs) if link}
    return [run for index, run in enumerate(runs) if index not in continued] or list(runs)
