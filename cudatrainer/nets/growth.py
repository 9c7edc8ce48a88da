"""Where the weights of a net go in a larger architecture, so that it gives the same evals."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.presets import differing_keys
from cudatrainer.nets.rules import key_of
from cudatrainer.nets.unit_places import Misfit, unit_places
from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.spec import BUCKET_ROWS, OWN_KING_ROWS, Tensor

MIRROR, G_FILE = 7, 6
Places = NDArray[np.int64]


def output_bucket_sources(old: Architecture, new: Architecture) -> list[list[int]]:
    """For each new output bucket, the old ones that its positions had, the commonest first."""
    material = map(new.material_of, range(new.topology.output_buckets))
    counts = (Counter(old.output_bucket_table[pieces][queen] for pieces, queen in each) for each in material)
    return [[bucket for bucket, _ in each.most_common()] for each in counts]


def table_factor(old: Architecture, new: Architecture) -> int:
    """What the tables' integers are multiplied by, if the new shift takes just that out again, as in Stockfish 18."""
    factor = round(new.pieces.weights.scale / old.pieces.weights.scale)
    is_taken_out = factor ** ACCUMULATOR_ACTIVATIONS[old.activation].degree == 2.0 ** (new.shift - old.shift)
    return factor if is_taken_out and not old.listed else 1


class View(NamedTuple):
    """How a side sees the board with its king on some square."""

    bucket: int
    flip: int  # of every square


def _view(architecture: Architecture, king: int) -> View:
    pieces = architecture.pieces
    flip = MIRROR * (pieces.is_mirrored and king % 8 >= 4)
    return View(pieces.king_map[king // 8 * (len(pieces.king_map) // 8) + (king ^ flip) % 8], flip)


def _misfits(old: Architecture, new: Architecture) -> Iterator[str]:
    fixed = {"activation": "activation", "ceiling": "top", "evalScale": "eval_scale"}
    for key, name in fixed.items():
        if getattr(old, name) != getattr(new, name):
            yield f"{key}: {getattr(old, name)} cannot become {getattr(new, name)}"
    if len(old.dense) != len(new.dense):
        yield f"L{min(len(old.dense), len(new.dense)) + 1}: only one of the two has that layer"
    sizes = {"width": (old.width, new.width), "perspectives": (old.perspectives, new.perspectives)}
    sizes["outputBuckets"] = old.topology.output_buckets, new.topology.output_buckets
    if old.pieces.is_mirrored or not new.pieces.is_mirrored:
        sizes["kingMap's buckets"] = old.topology.ft.buckets, new.topology.ft.buckets
    for layer, wider in zip(old.dense, new.dense, strict=False):
        sizes[f"{layer.name}.outputs"] = layer.outputs, wider.outputs
        if layer.top != wider.top:
            yield f"{layer.name}.ceiling: {layer.top:g} cannot become {wider.top:g}"
    yield from (f"{key}: {was} cannot shrink to {size}" for key, (was, size) in sizes.items() if size < was)
    input_sets = {table.name: table.inputs for table in new.listed}
    for table in (table for table in old.listed if table.inputs != input_sets.get(table.name)):
        assert table.inputs
        key = key_of(table.name)
        if table.name not in input_sets:
            yield f"{key}: it would lose its {table.inputs.title}"
        changed = (each for each in differing_keys(old, new) if each.startswith(f"{key}.") and ".weights" not in each)
        yield f"{', '.join(changed)}: the table's rows would mean something else"
    if old.psqt and not new.psqt:
        yield "psqt: it would lose that"


class Growth:
    """It raises Misfit if `old` cannot become `new`."""

    def __init__(self, old: Architecture, new: Architecture) -> None:
        for misfit in _misfits(old, new):
            raise Misfit(misfit)
        self.old, self.new, self._factor = old, new, table_factor(old, new)
        self._tensors = {tensor.name: tensor for tensor in new.topology.tensors}
        self._output_buckets = output_bucket_sources(old, new)
        self.outputs, self.inputs = unit_places(old.topology, new.topology)
        self.columns = self._by_neuron(old.width)
        self.inputs[0] = self._by_neuron(old.topology.dense_layers[0].weights.shape[1])
        # By new king bucket, its kings' squares as a side sees them without any mirror.
        self._kings = [
            [king for king in range(64) if _view(new, king).bucket == bucket]
            for bucket in range(new.topology.ft.buckets)
        ]
        self._ft_rows = np.concatenate([self._rows_for(kings) for kings in self._kings])
        self.flips = bool(np.any((self._ft_rows - np.arange(len(self._ft_rows))) % BUCKET_ROWS))

    def _by_neuron(self, count: int) -> Places:
        """Of an axis that goes through the neurons once for each perspective, or for each column of a pair."""
        rounds, neuron = np.divmod(np.arange(count), self.old.topology.neurons)
        return rounds * self.new.topology.neurons + neuron

    def _source(self, king: int) -> View:
        """The old bucket, and the flip from the new squares to the old."""
        was, now = _view(self.old, king), _view(self.new, king)
        return View(was.bucket, was.flip ^ now.flip)

    def _rows_for(self, kings: list[int]) -> Places:
        """The old rows that make a new bucket.

        Where it joins several, their mean would be no trained net at all. So the bucket of its likeliest king counts,
        the one nearest to g1, unless that is flipped against listed tables, which cannot follow.
        """

        def unlikeliness(king: int) -> tuple[bool, int, int]:
            return bool(self._source(king).flip and self.old.listed), king // 8, abs(king % 8 - G_FILE)

        bucket, flip = self._source(min(kings, key=unlikeliness))
        rows = BUCKET_ROWS * bucket + (np.arange(BUCKET_ROWS) ^ flip)
        for king in (king for king in kings if self._source(king).flip == flip):  # only its own bucket has trained it
            row = OWN_KING_ROWS + (king ^ _view(self.new, king).flip)
            rows[row] = BUCKET_ROWS * self._source(king).bucket + (row ^ flip)
        return rows

    def changes_of_evals(self) -> Iterator[str]:
        """Each begins with the key that keeps the new net from giving the old one's evals."""
        old, new = self.old, self.new
        if old.pieces.is_mirrored != new.pieces.is_mirrored and (new.pieces.is_mirrored or old.listed):
            yield f"kingMap {'adds' if new.pieces.is_mirrored else 'drops'} mirroring"
        elif any(len(set(map(self._source, kings))) > 1 for kings in self._kings):
            yield "kingMap puts kings of different buckets into one"
        if any(len(sources) > 1 for sources in self._output_buckets):
            yield "outputBuckets puts positions of different buckets into one"
        if self._factor > 1 and (top := self._factor * old.topology.whole_top) != new.topology.whole_top:
            yield f"ceiling clamps the accumulators at {new.topology.whole_top}, where the old one comes to {top}"
        for tensor in old.topology.packed_tensors:
            was, now = tensor.quantization, self._tensors[tensor.name].quantization
            if was.scale != now.scale and not (self._factor > 1 and tensor.neuron_axis == 2):
                yield f"{tensor.name.replace(' ', '.')}.scale rounds otherwise"
                break
        if old.shift != new.shift and self._factor == 1:
            yield "shift cuts L1's inputs otherwise"
        if old.eval_rule != new.eval_rule or bool(old.psqt) != bool(new.psqt):
            yield f"{'psqt' if old.eval_rule == new.eval_rule else 'evalRule'} rounds the eval otherwise"

    def _rescaled(self, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f":
            return array * np.float32(self._factor * self.old.pieces.weights.scale / self.new.pieces.weights.scale)
        if self._factor * max(-int(array.min()), int(array.max())) > np.iinfo(array.dtype).max:
            raise Misfit(f"at the new scale, its {tensor.name} do not fit {array.dtype}")
        return array * self._factor

    def placed(self, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        """An old tensor, or any state of it, in its new shape. What is new is zero."""
        (owner, *kind), shape = tensor.name.split(), self._tensors[tensor.name].shape
        output_buckets = [sources[0] for sources in self._output_buckets]
        if owner == "FT" and kind in (["weights"], ["psqt"]):
            array = array.reshape(-1, array.shape[2]).take(self._ft_rows, axis=0).reshape(*shape[:2], -1)
        if kind[-1:] == ["psqt"]:
            return array.take(output_buckets, axis=2)
        if tensor.neuron_axis == 2 and self._factor > 1:
            array = self._rescaled(tensor, array)
        if tensor.neuron_axis == 2 and array.shape == shape:
            return array
        grown = np.zeros(shape, array.dtype)
        if tensor.neuron_axis == 2:
            grown[..., self.columns] = array
        else:
            number = [layer.name for layer in self.old.dense].index(owner)
            rows = self.inputs[number][:, None] if kind[-1] == "weights" else [[0]]
            grown[:, rows, self.outputs[number]] = array if "factorizer" in kind else array[output_buckets]
        return grown
