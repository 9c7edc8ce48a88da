"""Where the outputs and the inputs of a net's dense layers lie in wider layers.

They cannot simply stay in front. Under `dual` the squares follow all the CReLUs, a gate pairs the two halves of a
layer, and Stockfish's last output of L1 skips to the end. But a link keeps the distance between an output and the
input that it feeds, so placing one value places all that are tied to it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernels.links import Link
from kernels.spec import Topology


class Misfit(ValueError):
    """One architecture cannot become another. The text begins with the key that differs."""


class Value(NamedTuple):
    layer: int  # among the dense ones. The net's output counts as an input of one more
    is_input: bool
    place: int


class Tie(NamedTuple):
    """Some values of one link. In the new net they lie equally far behind their `firsts`, and within `length`."""

    values: tuple[Value, ...]
    firsts: tuple[int, ...]
    length: int


def _readers(topology: Topology) -> list[tuple[Link, ...]]:
    return [*(layer.links for layer in topology.dense), topology.output]


def _key(reader: int, topology: Topology) -> str:
    return "output" if reader == len(topology.dense) else f"L{reader + 1}.reads, or L{reader}.activation"


def _kind(link: Link) -> tuple[object, ...]:
    return link.source, link.activation, link.sign, bool(link.gate)


def _ties(old: Topology, new: Topology) -> Iterator[Tie]:
    for reader, (links, wider_links) in enumerate(zip(_readers(old), map(list, _readers(new)), strict=True)):
        for link in links:
            if not (
                wider := next((w for w in wider_links if _kind(w) == _kind(link) and w.length >= link.length), None)
            ):
                term = f"{link.activation} L{link.source + 1} {link.first}-{link.first + link.length - 1}"
                raise Misfit(f"{_key(reader, old)}: it would lose the term `{term.removeprefix('none ')}`")
            wider_links.remove(wider)
            firsts = wider.place, wider.first, wider.first + wider.gate
            for k in range(link.length):
                outputs = (Value(link.source, False, link.first + gate + k) for gate in (0, link.gate))
                yield Tie((Value(reader, True, link.place + k), *outputs), firsts, wider.length)


def _spread(start: Value, place: int, ties: dict[Value, list[Tie]]) -> dict[Value, int] | None:
    """The places of all that is tied to `start`, or None if it cannot lie there."""
    places, waiting = {start: place}, [start]
    while waiting:
        for tie in ties[value := waiting.pop()]:
            if not 0 <= (offset := places[value] - tie.firsts[tie.values.index(value)]) < tie.length:
                return None
            for other, first in zip(tie.values, tie.firsts, strict=True):
                waiting += [other] * (other not in places)
                if places.setdefault(other, first + offset) != first + offset:
                    return None
    return places


def _terms_at(links: Sequence[Link], place: int) -> int:
    return sum(link.place <= place < link.place + link.length for link in links)


def unit_places(old: Topology, new: Topology) -> tuple[list[NDArray[np.int64]], list[NDArray[np.int64]]]:
    """For each dense layer, the new places of its old outputs, and of its old inputs. L1 has none of the latter."""
    ties, places, taken = defaultdict[Value, list[Tie]](list), dict[Value, int](), set[Value]()
    for tie in _ties(old, new):
        for value in tie.values:
            ties[value].append(tie)
    outputs = [[Value(number, False, k) for k in range(layer.outputs)] for number, layer in enumerate(old.dense)]
    # Those with the least choice come first.
    values = (value for layer in outputs for value in layer)
    for value in sorted(values, key=lambda each: min((tie.length for tie in ties[each]), default=np.inf)):
        for place in () if value in places else (value.place, *range(new.dense[value.layer].outputs)):
            found = _spread(value, place, ties) or {}
            moved = {each._replace(place=at) for each, at in found.items()}
            if found and len(moved) == len(found) and taken.isdisjoint(moved):
                places, taken = places | found, taken | moved
                break
        if value not in places:
            readers = (tie.values[0].layer for tie in ties[value])
            raise Misfit(f"{_key(next(readers, value.layer + 1), old)}: the old terms have no place among the new")
    for (reader, is_input, place), at in places.items():
        if is_input and _terms_at(_readers(old)[reader], place) != _terms_at(_readers(new)[reader], at):
            raise Misfit(f"{_key(reader, old)}: a new term would be added to an old one; it could be joined instead")
    inputs = [
        [Value(number, True, k) for k in range(layer.inputs if number else 0)] for number, layer in enumerate(old.dense)
    ]
    new_outputs, new_inputs = (
        [np.array([places[v] for v in each], np.int64) for each in lot] for lot in (outputs, inputs)
    )
    return new_outputs, new_inputs
