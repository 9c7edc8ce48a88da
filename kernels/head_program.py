"""A head as a short list of stages, which `head.py` walks. So one compiled kernel serves every dense stack.

The stages work on lines. A line holds one value, such as one output of L2, for all the positions of a round:

    L1's sums | L2's sums | ... | the output | in training, the deltas of all those | L2's inputs | L3's inputs | ...
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernels.activations import ACTIVATIONS
from kernels.buffers import GROUP
from kernels.links import Reading, Rescale
from kernels.spec import Topology
from kernels.units import L1Pass

# The kinds of stage. Training has only the first two, and they are the ones that it can take backwards.
LINK, PRODUCT, WHOLE_LINK, WHOLE_PRODUCT, TO_FLOATS, TO_WHOLES = range(6)


class Stage(NamedTuple):
    """It reads `length` lines from `source` on, and writes from `target` on. The first stage describes L1's sums."""

    kind: int
    source: int
    target: int
    length: int
    # A product's [input + 1][output] weights, in the dense layers' copies and in a group's part of their gradient:
    outputs: int = 0
    weights: int = 0
    part: int = 0
    # A link's `Reading`, with the activation's place in ACTIVATIONS:
    activation: int = 0
    gate: int = 0
    sign: int = 1
    squares_first: int = 0
    multiplier: int = 1
    divisor: int = 1
    shift: int = 0
    one: int = 0
    whole_top: int = 0
    gain: float = 1.0  # also the factor of a conversion
    top: float = 1.0


STAGE_WORDS = len(Stage._fields)
WHOLE_FIELDS = Stage._fields.index("gain")


class Sizes(NamedTuple):
    stages: int
    lines: int
    stride: int  # of the lines
    round_bits: int  # a round has 2 ** this positions
    l1_bits: int  # and L1 2 ** this padded outputs
    output: int  # its line
    has_psqt: int  # then that line begins with PSQT's sum
    to_deltas: int  # from a sum's line to that of its delta
    part: int  # the floats of a group's part of the gradients of all layers after L1


class LineRoom(NamedTuple):
    floats: int
    padding: int  # after each line, so that the lines begin in different banks or cache sets


class _Writer:
    def __init__(self, topology: Topology, as_engine: bool, keeps_deltas: bool) -> None:
        self._topology, self._as_engine = topology, as_engine
        self._outputs = [layer.padded[1] for layer in topology.dense_layers]
        *self._sums, self.output = itertools.accumulate(self._outputs, initial=0)
        self.to_deltas = self.output + 1
        self.lines = self.to_deltas * (1 + keeps_deltas)
        # The engine may read a layer in the other kind of number, or at another scale. One copy serves all in turn.
        self._converted = self._claim(max(self._outputs) if as_engine else 0)

    def _claim(self, lines: int) -> int:
        self.lines += lines
        return self.lines - lines

    def _link(self, reading: Reading, inputs: int, scale: float | None) -> Iterator[Stage]:
        link, source = reading.link, self._sums[reading.link.source] + reading.link.first
        source_scale = self._topology.sum_scales[link.source] if self._as_engine else None
        if bool(scale) != bool(source_scale):
            kind, factor = (TO_WHOLES, scale) if scale else (TO_FLOATS, 1 / (source_scale or 1))
            yield Stage(kind, source, self._converted, link.length + link.gate, gain=factor)
            source = self._converted
        stage = Stage(WHOLE_LINK if scale else LINK, source, inputs + link.place, link.length)
        yield stage._replace(
            activation=list(ACTIVATIONS).index(link.activation),
            squares_first=ACTIVATIONS[link.activation].squares_first,
            **(reading.rescale or Rescale())._asdict(),
            **{name: getattr(reading, name) for name in ("one", "whole_top", "gain", "top")},
            gate=link.gate,
            sign=link.sign,
        )

    def stages(self, sum_unit: float) -> Iterator[Stage]:
        topology = self._topology
        l1_rescale = topology.l1_scales.rescale if self._as_engine else None
        kind = WHOLE_PRODUCT if l1_rescale else TO_FLOATS if self._as_engine else PRODUCT
        l1 = Stage(kind, 0, 0, 2 * topology.padded_neurons, self._outputs[0])
        yield l1._replace(gain=sum_unit, **(l1_rescale or Rescale())._asdict())
        scales = [scale if self._as_engine else None for scale in topology.input_scales]
        places = zip(self._sums[1:], list(topology.small_starts.values())[1:], topology.part_starts, strict=False)
        for layer, readings, scale, place in zip(topology.dense[1:], topology.readings, scales, places, strict=False):
            inputs, (sums, weights, part) = self._claim(layer.inputs), place
            for reading in readings:
                yield from self._link(reading, inputs, scale)
            yield Stage(WHOLE_PRODUCT if scale else PRODUCT, inputs, sums, layer.inputs, layer.outputs, weights, part)
        terms = self._claim(1) if self._as_engine and topology.psqt else self.output
        for reading in topology.readings[-1]:
            yield from self._link(reading, terms, scales[-1])
        if self._as_engine and not scales[-1]:
            yield Stage(TO_WHOLES, terms, terms, 1, gain=topology.output_scale)
        if terms != self.output:
            yield Stage(WHOLE_LINK, terms, self.output, 1)._replace(**topology.output_rescale._asdict())


def head_program(topology: Topology, l1: L1Pass, room: LineRoom, keeps_deltas: bool = False) -> NDArray[np.int32]:
    """The sizes and then the stages, in STAGE_WORDS words each."""
    writer = _Writer(topology, l1.form.as_engine, keeps_deltas)
    stages = list(writer.stages(topology.l1_scales.unit if l1.form.as_engine else l1.sum_unit))
    longest = room.floats // writer.lines // 4 * 4
    round_bits, l1_bits = min(max(longest - room.padding, 4), GROUP).bit_length() - 1, l1.form.outputs.bit_length() - 1
    stride = min((1 << round_bits) + room.padding, longest)
    places = writer.output, bool(topology.psqt), writer.to_deltas
    sizes = Sizes(len(stages), writer.lines, stride, round_bits, l1_bits, *places, topology.part_starts[-1])
    wholes = np.array([stage[:WHOLE_FIELDS] for stage in stages], np.int32)
    floats = np.array([stage[WHOLE_FIELDS:] for stage in stages], np.float32)
    return np.vstack([np.resize(np.array(sizes, np.int32), STAGE_WORDS), np.c_[wholes, floats.view(np.int32)]]).ravel()
