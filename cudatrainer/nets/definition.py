"""From the YAML of an architecture file to an `Architecture`. docs/architectures.md describes the keys."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.nets import wiring
from cudatrainer.nets.architecture import FEWEST_PIECES, Architecture, EvalRule, Limits, OutputBucketTable, by_material
from cudatrainer.nets.containers import CONTAINERS
from cudatrainer.nets.containers.literal_header import spelled_entries
from cudatrainer.nets.containers.stockfish import STOCKFISH
from cudatrainer.nets.inputs import PieceSquares
from cudatrainer.nets.layout import LEB128, ZSTD, Container, Field, Layout
from cudatrainer.nets.own_inputs.keys import described_sets
from cudatrainer.nets.rules import broken_rules
from cudatrainer.support import values
from cudatrainer.support.text import printable
from cudatrainer.support.yaml_text import Section, parse_yaml
from kernels.activations import ACCUMULATOR_ACTIVATIONS, NONE
from kernels.inputs import INPUT_SETS, ROW_ORDERS
from kernels.limits import MAX_DENSE_LAYERS, MAX_OUTPUT_BUCKETS, MAX_WIDTH, WIDTH_MULTIPLE
from kernels.links import Link
from kernels.spec import MAX_PIECES, Dense, Factorizer, InputSet, Quantization, Table, ceil_div

DENSE_NAMES = tuple(f"L{number + 1}" for number in range(MAX_DENSE_LAYERS))
KEYS = (
    *("kingMap", "width", "activation", "ceiling", "perspectives", "shift", "outputBuckets", "splitByQueen"),
    *("bucketsStartEqual", "rounded", "evalScale", "evalRule", "FT", *INPUT_SETS, "inputs", "psqt", *DENSE_NAMES),
    *("output", "limits", "file"),
)
DENSE_KEYS = "outputs", "activation", "reads", "ceiling", "weights", "biases", "factorizer"
FILE_KEYS = "header", "tensors", "perBucket", "alignment", "padding"
LIMIT_KEYS = "accumulator", "skip", "fourProducts"
TYPES = "int8", "int16", "int32", "float32"
USUAL_TABLE_SCALE = 255.0
DEEPEST_KEY = 4  # as in inputs.passed.weights.scale
# A field's run, and whether its output buckets lie inside.
ORDERS = {
    "bucket-input-output": (1, False),
    "bucket-output-input": (None, False),
    "input-bucket-output": (1, True),
    "blocks-of-4": (4, False),
}
PADDINGS = {"zeros": b"\0", "bullet": b"bullet"}
SCALE, CLIP = values.ratio(1e-6, 2**31), values.ratio(1e-6, 1e9)
DEVIATION = values.or_none(values.ratio(1e-9, 6), "auto")
CEILING = values.ratio(1 / 64, 64)


def _refuse_blanks(node: yaml.Node | None, source: object, keys: Sequence[str] = ()) -> None:
    """YAML reads a key with nothing after it as none, but it is more likely that a value was lost."""
    for name, value in node.value if isinstance(node, yaml.MappingNode) and len(keys) < DEEPEST_KEY else ():
        path = [*keys, name.value if isinstance(name, yaml.ScalarNode) else "?"]
        if isinstance(value, yaml.ScalarNode) and not value.value:
            place = f"{source}, line {name.start_mark.line + 1}: {printable('.'.join(path))}"
            raise TrainerError(f"{place}: it has no value; give one, or leave the key out")
        if len(value.value) <= len(KEYS):  # a longer mapping has unknown keys, and aliases could make it vast
            _refuse_blanks(value, source, path)


def _king_map(value: object) -> list[int]:
    words = value if isinstance(value, list) else str(value).replace(",", " ").split()
    if len(words) not in (32, 64):
        raise ValueError(f"32 buckets for a mirrored board or 64 for a whole one (it has {len(words)})")
    return list(map(values.integer(0, 63), words))


def _names(value: object) -> list[str]:
    if not isinstance(value, list):
        raise ValueError("a list such as [FT weights, FT biases]")
    return [" ".join(name.replace("+", " + ").split()) for name in value]


def _header(value: object) -> list[str] | str | int | None:
    if isinstance(value, list):
        return spelled_entries(value)
    try:
        return STOCKFISH if str(value).lower() == STOCKFISH else values.or_none(values.integer(1, 2**32 - 1))(value)
    except ValueError as error:
        raise ValueError(f"a list of entries, {STOCKFISH} or {error}") from None


def _output_buckets(value: object) -> int | list[int]:
    if not isinstance(value, list):
        return values.integer(1, MAX_OUTPUT_BUCKETS)(value)
    if len(value) != MAX_PIECES + 1:
        raise ValueError(f"a bucket for each number of pieces from 0 to {MAX_PIECES} (it has {len(value)})")
    return list(map(values.integer(0, MAX_OUTPUT_BUCKETS - 1), value))


def _output_bucket_table(root: Section) -> OutputBucketTable:
    given, by_queen = root.value("outputBuckets", _output_buckets, 1), root.value("splitByQueen", values.switch, False)

    def evenly(count: int) -> list[int]:
        return [(pieces - FEWEST_PIECES) // ceil_div(MAX_PIECES, count) for pieces in range(MAX_PIECES + 1)]

    buckets = given if isinstance(given, list) else evenly(given)
    if not isinstance(given, list) and buckets[-1] != given - 1:
        all_used = [count for count in range(1, MAX_OUTPUT_BUCKETS + 1) if evenly(count)[-1] == count - 1]
        raise root.error("outputBuckets", f"no position would reach the last; these work, or a list: {all_used}")
    if unused := set(range(max(buckets[FEWEST_PIECES:]))) - set(buckets[FEWEST_PIECES:]):
        raise root.error("outputBuckets", f"no position has the bucket {min(unused)}; number them from 0 without a gap")
    return by_material(lambda pieces, has_queen: buckets[pieces] * (1 + by_queen) + (has_queen and by_queen))


def _factorizer(layer: Section) -> Factorizer | None:
    return Factorizer(layer.section("factorizer", ("clip",)).value("clip", CLIP)) if layer.has("factorizer") else None


class _Layers:
    """Reads the layers in order, and gathers what their tensors say about the start and the file."""

    def __init__(self, root: Section, folder: Path | None) -> None:
        self._root, self._folder = root, folder
        self.tables = list[str]()
        self._names = DENSE_NAMES[
            : 1 + max(number for number, name in enumerate(DENSE_NAMES) if root.has(name) or not number)
        ]
        self.deviations: list[float | None] = []
        self.fields: dict[str, Field] = {}
        self._outputs: list[int] = []
        self._last: Section = root

    def _tensor(self, layer_name: str, layer: Section, part: str, more_keys: Sequence[str] = ()) -> Quantization:
        """A file may hold a tensor in floats with a scale, or a table in a wider type. The engine converts those."""
        tensor, name = layer.section(part, ("type", "scale", "clip", "storedAs", *more_keys)), f"{layer_name} {part}"
        dtype = file_type = tensor.value("type", values.word_of(TYPES))
        usual_scale = USUAL_TABLE_SCALE if layer_name in self.tables else 1.0
        scale = tensor.value("scale", SCALE, usual_scale) if dtype == "float32" else tensor.value("scale", SCALE)
        clip = tensor.value("clip", CLIP)
        if layer_name in self.tables:
            dtype = min(dtype, "int16" if layer_name == "FT" else "int8", key=TYPES.index)
        elif dtype == "float32" and scale != 1:
            dtype = "int8" if part == "weights" and round(clip * scale) <= 127 else "int32"
        if tensor.has("storedAs"):
            if not (wider := TYPES[TYPES.index(file_type) + 1 : -1]):
                raise tensor.error("storedAs", f"no integer is wider than {file_type}; leave it out")
            file_type = tensor.value("storedAs", values.word_of(wider))
        if "init" in more_keys:
            self.deviations.append(tensor.value("init", DEVIATION, None))
        order = ORDERS[tensor.value("order", values.word_of(ORDERS), next(iter(ORDERS)))]
        multiple = tensor.value("padInputs", values.integer(1, MAX_WIDTH), 1)
        self.fields[name] = Field(name, *order, None if file_type == dtype else file_type, input_multiple=multiple)
        return Quantization(dtype, scale, clip)

    def _tensors(self, name: str, layer: Section) -> tuple[Quantization, Quantization]:
        of_weights = "init", "order", *(() if name in self.tables else ("padInputs",))
        return self._tensor(name, layer, "weights", of_weights), self._tensor(name, layer, "biases")

    def pieces(self) -> PieceSquares:
        king_map = self._root.value("kingMap", values.or_none(_king_map), None) or [0] * 64
        ft = self._root.section("FT", ("rows", "weights", "biases", "factorizer"))
        self.tables.append("FT")
        pieces = PieceSquares("FT", tuple(king_map), *self._tensors("FT", ft), _factorizer(ft))
        row_order = ft.value("rows", values.or_none(values.word_of(ROW_ORDERS)), None)
        self.fields["FT weights"] = replace(self.fields["FT weights"], row_order=row_order)
        return pieces

    def _built_in_sets(self) -> Iterator[tuple[str, Section, InputSet]]:
        for name, kind in ((name, kind) for name, kind in INPUT_SETS.items() if self._root.has(name)):
            keys = dataclasses.fields(kind)
            table = self._root.section(name, (*(key.name for key in keys), "weights"))
            yield name, table, kind(*(table.value(key.name, key.metadata["parse"], key.default) for key in keys))

    def listed(self) -> Iterator[Table]:
        for name, table, inputs in (*self._built_in_sets(), *described_sets(self._root, KEYS, self._folder)):
            self.tables.append(name)
            weights = self._tensor(name, table, "weights", ("init",))
            yield Table(name, inputs.rows, inputs.max_active, weights, inputs=inputs)

    def psqt(self) -> Quantization | None:
        """Each table has one, with its rows in the same order."""
        if not self._root.has("psqt"):
            return None
        for table in self.tables:
            self.fields[f"{table} psqt"] = Field(f"{table} psqt", row_order=self.fields[f"{table} weights"].row_order)
        tensor = self._root.section("psqt", ("type", "scale", "clip"))
        dtype = tensor.value("type", values.word_of(TYPES[:-1]))
        return Quantization(dtype, tensor.value("scale", SCALE), tensor.value("clip", CLIP))

    def _links(
        self, reader: Section, key: str, links_of: Callable[[object, Sequence[int]], list[Link]]
    ) -> tuple[Link, ...]:
        """Without the key, a reader takes all of the layer before it, through that layer's `activation`."""
        before, is_output = f"L{len(self._outputs)}", key == "output"
        word = self._last.value("activation", values.or_none(values.word_of(wiring.WORDS)), None)

        def parse(value: object) -> list[str]:
            links_of(value, self._outputs)
            return wiring.spelled(value, self._outputs)

        entries = reader.value(key, parse, None) if reader.has(key) else None
        if word and (entries or is_output):
            place = (
                "the last layer has none, unless `output` names one" if is_output else f"`{key}` names the activations"
            )
            raise self._last.error("activation", f"{place}; leave it out")
        if not entries and not word and not is_output:
            raise self._last.error(
                "activation", f"{' or '.join(wiring.WORDS)} would work, or `reads` in the next layer"
            )
        if not entries and is_output and self._outputs[-1] != 1:
            raise self._last.error("outputs", "the last layer has 1, unless `output` says which of its outputs to add")
        try:
            return tuple(links_of(entries or f"{word or NONE} {before}", self._outputs))
        except ValueError as error:
            raise self._last.error("activation", f"expected {error}") from None

    def dense(self) -> Iterator[Dense]:
        for name in self._names:
            layer = self._root.section(
                name, [key for key in DENSE_KEYS if self._outputs or key not in ("reads", "ceiling")]
            )
            links = self._links(layer, "reads", wiring.joined_links) if self._outputs else ()
            self._outputs.append(layer.value("outputs", values.integer(1, MAX_WIDTH)))
            tensors, self._last = self._tensors(name, layer), layer
            yield Dense(
                name, self._outputs[-1], *tensors, links, layer.value("ceiling", CEILING, 1), _factorizer(layer)
            )

    def output(self) -> tuple[Link, ...]:
        return self._links(self._root, "output", wiring.summed_links)


def _container(file: Section) -> Container:
    header = file.value("header", _header, None)
    container = next(filter(None, (kind.described(header, file) for kind in CONTAINERS)))
    for key in (key for kind in CONTAINERS for key in kind.keys if file.has(key) and key not in container.keys):
        raise file.error(key, "this kind of `header` has none; leave it out")
    return container


def _entries(entries: Sequence[str]) -> Iterator[tuple[str, bool, bool]]:
    """Each tensor's name, whether it is compressed, and whether it joins a block, as B does in `leb128 A + B`."""
    for entry in entries:
        block = re.fullmatch(f"(?i:{LEB128}) (.*)", entry)
        names = block[1].split(" + ") if block else [entry]
        yield from ((name, bool(block), place > 0) for place, name in enumerate(names))


def _layout(root: Section, fields: dict[str, Field], tables: Sequence[str]) -> Layout:
    file = root.section("file", (*FILE_KEYS, *(key for kind in CONTAINERS for key in kind.keys)))
    lots = list(_entries(file.value("tensors", _names))), list(_entries(file.value("perBucket", _names, [])))
    if not lots[0] or sorted(name for lot in lots for name, *_ in lot) != sorted(fields):
        raise file.error("tensors", f"it and perBucket must name each of these once: {', '.join(fields)}")
    for name in (name for name, *_ in lots[1] if name.split()[0] in tables):
        raise file.error("perBucket", f"the buckets share the {name}, so list those under tensors")
    shared, per_output_bucket = (
        tuple(replace(fields[name], is_compressed=is_packed, joins_block=joins) for name, is_packed, joins in lot)
        for lot in lots
    )
    return Layout(
        _container(file),
        shared,
        per_output_bucket,
        alignment=file.value("alignment", values.integer(1, 4096), 64),
        padding=PADDINGS[file.value("padding", values.word_of(PADDINGS), "zeros")],
        compression=file.value("compression", values.or_none(values.word_of((LEB128, ZSTD))), None),
    )


def _limits(root: Section) -> Limits:
    if not root.has("limits"):
        return Limits()
    section = root.section("limits", LIMIT_KEYS)
    return Limits(*(section.value(key, values.or_none(values.integer(1, 2**31 - 1)), None) for key in LIMIT_KEYS))


def parse_definition(text: str, source: object, folder: Path | None = None) -> Architecture:
    """It is named by a hash of all that it says but the width, so comments, order and spelling do not count.

    Only a file that the user has named has a `folder`, and only then is any Python file run.
    """
    document = parse_yaml(text, source)
    root = Section(document, KEYS, source)
    _refuse_blanks(document, source)
    layers = _Layers(root, folder)
    unnamed = Architecture(
        name="",
        pieces=layers.pieces(),
        listed=tuple(layers.listed()),
        psqt=layers.psqt(),
        width=root.value("width", values.integer(WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)),
        activation=root.value("activation", values.word_of(ACCUMULATOR_ACTIVATIONS)),
        top=root.value("ceiling", CEILING, 1),
        perspectives=root.value("perspectives", values.integer(1, 2), 2),
        shift=root.value("shift", values.integer(0, 24), 0),
        dense=tuple(layers.dense()),
        output=layers.output(),
        output_bucket_table=_output_bucket_table(root),
        is_rounded=root.value("rounded", values.switch),
        eval_scale=root.value("evalScale", values.ratio(1, 10000)),
        eval_rule=EvalRule(root.value("evalRule", values.word_of([rule.value for rule in EvalRule]), "truncate")),
        initial_deviations=tuple(layers.deviations),
        output_buckets_start_equal=root.value("bucketsStartEqual", values.switch, False),
        layout=_layout(root, layers.fields, layers.tables),
        limits=_limits(root),
    )
    for key, remedy in broken_rules(unnamed.topology, unnamed.layout):
        raise root.error(key, remedy)
    definition = json.dumps({key: value for key, value in root.taken.items() if key != "width"}, sort_keys=True)
    name = f"custom-{hashlib.sha256(definition.encode()).hexdigest()[:8]}"
    return replace(unnamed, name=name, definition=definition)
