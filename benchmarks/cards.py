"""What the emulator's counts imply for a step on four cards. These are calculations, and no measurements."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cudatrainer.support.values import abbreviated

ISSUED_A_CLOCK = 4  # instructions of a warp, on one SM
L1_LAUNCHERS = "sum_l1", "sum_l1_gradient"
# The launcher of each kernel that is not named after its own.
LAUNCHERS = {
    **dict.fromkeys(["rank_rows", "plan_chunks"], "prepare_ft_gradient"),
    **dict.fromkeys(["choose_units", "backpropagate_l1"], "sum_l1_gradient"),
    **{"accumulate_floats": "accumulate", "sum_float_l1": "sum_l1", "take_psqt_gradient": "sum_psqt_gradient"},
    **{"tally_threats": "schedule_threat_rows", **dict.fromkeys(["keep_deltas", "weigh_entries"], "update_threats")},
}


class Card(NamedTuple):
    name: str
    sms: int
    gigahertz: float
    gigabytes_a_second: float


CARDS = (
    Card("RTX 3060", 28, 1.8, 320),
    Card("RTX 5070", 48, 2.6, 590),
    Card("RTX 4090", 128, 2.6, 900),
    Card("H100 SXM", 132, 1.85, 3000),
)


def card_rows(counts: Mapping[str, Mapping[str, Any]], least: Mapping[str, int], positions: int) -> Iterator[list[str]]:
    """A launcher takes at least the time of its least bytes, of its wavefronts, and of issuing its instructions."""
    clocks = dict.fromkeys(least, 0.0)
    for name, kernel in counts.items():
        issuing = (kernel["instructions"] - kernel["copies"]) / ISSUED_A_CLOCK
        clocks[LAUNCHERS.get(name, name)] += max(issuing, kernel["wavefronts"])
    for card in CARDS:
        moving = {name: size / card.gigabytes_a_second / 1e6 for name, size in least.items()}
        floors = {name: max(moving[name], clocks[name] / card.sms / card.gigahertz / 1e6) for name in least}
        floor, saved = sum(floors.values()), sum(floors[name] - moving[name] for name in L1_LAUNCHERS)
        yield [card.name, f"{floor:.2f}", abbreviated(1000 * positions / floor), f"{saved / floor:.1%}"]
