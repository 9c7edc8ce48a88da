"""How ranks come to start the same run. The leader decides, since only it need see the run's folder."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from cudatrainer.errors import TrainerError
from cudatrainer.nets.model import Model
from cudatrainer.runs.identity import Identity, as_text, differences
from cudatrainer.runs.run_data import own_copy
from cudatrainer.runs.start import Start
from cudatrainer.settings import OPTIONS, Settings
from cudatrainer.support.ranks import Ranks
from cudatrainer.training.shards import check_split, split

T = TypeVar("T")

# Data counts by its content, so each machine may keep its copy where it likes.
DATA = ("data", "validation_data")
PER_RANK = ("device", "threads")


def require_alike(ranks: Ranks, facts: Identity, subject: str) -> None:
    first, *others = ranks.from_all(facts)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise TrainerError(f"ranks 0 and {rank} have different {subject}: {'; '.join(differences(first, other))}")


def led(ranks: Ranks, decide: Callable[[], T]) -> T | None:
    """The leader's decision. Its refusal is raised on every rank."""
    try:
        decision, refusal = decide() if ranks.leads else None, ""
    except TrainerError as error:
        if ranks.count == 1:
            raise
        decision, refusal = None, str(error)
    if refusal := ranks.share(refusal):
        raise TrainerError(refusal)
    return decision


def _own_start(leaders: Start, asked: Settings) -> Start:
    own = {name: value for name, value in asked.given().items() if name in DATA}
    settings = leaders.settings.changed(**own, device=asked.device, threads=asked.threads)
    return replace(leaders, settings=settings, data=own_copy(settings, leaders.state.terms, leaders.data))


def agree_on_start(ranks: Ranks, asked: Settings, plan: Callable[[], tuple[Start, Model]]) -> tuple[Start, Model]:
    """The leader's plan, with this rank's own data files and its shard of the network."""
    common = {o.flag: as_text(getattr(asked, name)) for name, o in OPTIONS.items() if name not in DATA + PER_RANK}
    require_alike(ranks, common, "settings")
    planned = led(ranks, plan)
    leaders = ranks.share(planned[0] if planned else None)
    assert leaders.settings.accumulator_size
    check_split(leaders.settings.accumulator_size, ranks.count)
    start = leaders if ranks.leads else _own_start(leaders, asked)
    require_alike(ranks, dict(zip(("data", "validationData"), start.data.fingerprints, strict=True)), "data")
    return start, ranks.deal(split(planned[1], ranks.count) if planned else [])
