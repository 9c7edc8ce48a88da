"""From the YAML of an architecture file to an `Architecture`. docs/architectures.md describes the keys."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import FEWEST_PIECES, Architecture, EvalRule, VariantTable, by_material
from cudatrainer.nets.inputs import PieceSquares, Threats
from cudatrainer.nets.layout import Field, Layout
from cudatrainer.nets.rules import broken_rules
from cudatrainer.support import values
from cudatrainer.support.text import printable
from cudatrainer.support.yaml_text import Section, parse_yaml
from kernels.formulas import ACTIVATIONS
from kernels.limits import MAX_VARIANTS, MAX_WIDTH, WIDTH_MULTIPLE
from kernels.spec import MAX_PIECES, Activation, Dense, Factorizer, Quantization, ceil_div

KEYS = (
    *("kingMap", "width", "activation", "outputBuckets", "splitByQueen", "bucketsStartEqual", "rounded"),
    *("evalScale", "evalRule", "FT", "TI", "L1", "L2", "L3", "file"),
)
DENSE_NAMES = "L1", "L2", "L3"
ACTIVATION_NAMES = {"CReLU": Activation.CRELU, "SCReLU": Activation.SCRELU, "pairwise": Activation.PAIRWISE}
TYPES = "int8", "int16", "int32", "float32"
# The types that `rules.py` allows these tensors.
FEWER_TYPES = {"FT weights": ["int16"], "FT biases": ["int16"], "TI weights": ["int8"], "L1 weights": ["int8", "int16"]}
DEEPEST_KEY = 3  # as in L1.weights.scale
# A field's run, and whether its variants lie inside.
ORDERS = {
    "bucket-input-output": (1, False),
    "bucket-output-input": (None, False),
    "input-bucket-output": (1, True),
    "blocks-of-4": (4, False),
}
PADDINGS = {"zeros": b"\0", "bullet": b"bullet"}
SCALE, CLIP = values.ratio(1e-6, 2**31), values.ratio(1e-6, 1e9)
DEVIATION = values.or_none(values.ratio(1e-9, 6), "auto")


def _offering(parse: values.Parser, offer: str) -> values.Parser:
    """A parser whose error offers only what would work. The rules refuse its other values, with their reasons."""

    def parse_or_offer(value: object) -> object:
        try:
            return parse(value)
        except ValueError:
            raise ValueError(offer) from None

    return parse_or_offer


ACCUMULATOR_ACTIVATION = _offering(
    values.word_of(ACTIVATION_NAMES), f"{' or '.join(ACTIVATION_NAMES)}, each of which clamps to 0..1 first"
)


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
    return value


def _variant_table(root: Section) -> VariantTable:
    buckets = root.value("outputBuckets", values.integer(1, MAX_VARIANTS), 1)
    by_queen = root.value("splitByQueen", values.switch, False)

    def bucket_of(pieces: int, buckets: int) -> int:
        return (pieces - FEWEST_PIECES) // ceil_div(MAX_PIECES, buckets)

    all_used = [count for count in range(1, MAX_VARIANTS + 1) if bucket_of(MAX_PIECES, count) == count - 1]
    if buckets not in all_used:
        raise root.error("outputBuckets", f"no position would reach the last; these work: {all_used}")
    return by_material(lambda pieces, has_queen: bucket_of(pieces, buckets) * (1 + by_queen) + (has_queen and by_queen))


class _Layers:
    """Reads the layers in order, and gathers what their tensors say about the start and the file."""

    def __init__(self, root: Section) -> None:
        self._root = root
        self.dense_names = DENSE_NAMES if root.has("L2") or root.has("L3") else DENSE_NAMES[:1]
        self.deviations: list[float | None] = []
        self.fields: dict[str, Field] = {}

    def _tensors(self, name: str, layer: Section) -> tuple[Quantization, Quantization]:
        weights = layer.section("weights", ("type", "scale", "clip", "init", "order"))
        biases = layer.section("biases", ("type", "scale", "clip"))
        self.deviations.append(weights.value("init", DEVIATION, None))
        order = ORDERS[weights.value("order", values.word_of(ORDERS), next(iter(ORDERS)))]
        for field in (Field(f"{name} weights", *order), Field(f"{name} biases")):
            self.fields[field.tensor] = field
        return self._quantization(f"{name} weights", weights), self._quantization(f"{name} biases", biases)

    @staticmethod
    def _quantization(name: str, tensor: Section) -> Quantization:
        dtype = tensor.value("type", _offering(values.word_of(TYPES), " or ".join(FEWER_TYPES.get(name, TYPES))))
        scale = tensor.value("scale", SCALE, 1.0) if dtype == "float32" else tensor.value("scale", SCALE)
        return Quantization(dtype, scale, tensor.value("clip", CLIP))

    def pieces(self) -> PieceSquares:
        king_map = self._root.value("kingMap", values.or_none(_king_map), None) or [0] * 64
        ft, factorizer = self._root.section("FT", ("weights", "biases", "factorizer")), None
        if ft.has("factorizer"):
            factorizer = Factorizer(ft.section("factorizer", ("clip",)).value("clip", CLIP))
        return PieceSquares("FT", tuple(king_map), *self._tensors("FT", ft), factorizer)

    def threats(self) -> tuple[Threats, ...]:
        if not self._root.has("TI"):
            return ()
        weights = self._root.section("TI", ("weights",)).section("weights", ("type", "scale", "clip", "init"))
        self.deviations.append(weights.value("init", DEVIATION, None))
        self.fields["TI weights"] = Field("TI weights")
        return (Threats("TI", self._quantization("TI weights", weights)),)

    def dense(self, name: str) -> Dense:
        layer = self._root.section(name, ("outputs", "activation", "weights", "biases"))
        hidden = " or ".join(word for word, known in ACTIVATION_NAMES.items() if known in ACTIVATIONS)
        offer = "none in the last layer" if name == self.dense_names[-1] else hidden
        activation = layer.value("activation", _offering(values.or_none(values.word_of(ACTIVATION_NAMES)), offer), None)
        outputs, tensors = layer.value("outputs", values.integer(1, MAX_WIDTH)), self._tensors(name, layer)
        return Dense(name, outputs, ACTIVATION_NAMES.get(activation, Activation.NONE), *tensors)


def _layout(root: Section, fields: dict[str, Field]) -> Layout:
    file = root.section("file", ("header", "tensors", "perBucket", "alignment", "padding"))
    shared, per_variant = file.value("tensors", _names), file.value("perBucket", _names, [])
    if not shared or sorted(shared + per_variant) != sorted(fields):
        raise file.error("tensors", f"it and perBucket must name each of these once: {', '.join(fields)}")
    if any(name.startswith(("FT", "TI")) for name in per_variant):
        raise file.error("perBucket", "the buckets share FT and TI, so list those under tensors")
    return Layout(
        version=file.value("header", values.or_none(values.integer(1, 2**32 - 1)), None),
        shared=tuple(map(fields.__getitem__, shared)),
        per_variant=tuple(map(fields.__getitem__, per_variant)),
        alignment=file.value("alignment", values.integer(1, 4096), 64),
        padding=PADDINGS[file.value("padding", values.word_of(PADDINGS), "zeros")],
    )


def parse_definition(text: str, source: object) -> Architecture:
    """It is named by a hash of all that it says but the width, so comments, order and spelling do not count."""
    document = parse_yaml(text, source)
    root = Section(document, KEYS, source)
    _refuse_blanks(document, source)
    layers = _Layers(root)
    unnamed = Architecture(
        name="",
        pieces=layers.pieces(),
        more_inputs=layers.threats(),
        width=root.value("width", values.integer(WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)),
        activation=ACTIVATION_NAMES[root.value("activation", ACCUMULATOR_ACTIVATION)],
        dense=tuple(map(layers.dense, layers.dense_names)),
        variant_table=_variant_table(root),
        is_rounded=root.value("rounded", values.switch),
        eval_scale=root.value("evalScale", values.ratio(1, 10000)),
        eval_rule=EvalRule(root.value("evalRule", values.word_of([rule.value for rule in EvalRule]), "truncate")),
        initial_deviations=tuple(layers.deviations),
        variants_start_equal=root.value("bucketsStartEqual", values.switch, False),
        layout=_layout(root, layers.fields),
    )
    for key, remedy in broken_rules(unnamed.topology):
        raise root.error(key, remedy)
    definition = json.dumps({key: value for key, value in root.taken.items() if key != "width"}, sort_keys=True)
    name = f"custom-{hashlib.sha256(definition.encode()).hexdigest()[:8]}"
    return replace(unnamed, name=name, definition=definition)
