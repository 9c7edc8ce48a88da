"""A net in a larger architecture gives the same evals, and all that is new in it learns."""

import numpy as np
import pytest

from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.nets.definition import parse_definition
from cudatrainer.nets.growth import Growth
from cudatrainer.nets.model import Model, pack
from cudatrainer.nets.new_parts import grown
from cudatrainer.nets.presets import PRESETS, preset_text
from cudatrainer.nets.unit_places import Misfit
from tests.engines.formula_nets import FILES
from tests.own_architectures import with_changes
from tests.support import sample_examples

PLAIN_TENSORS = [f"{layer} {part}" for layer in ("FT", "L1", "L2", "L3") for part in ("weights", "biases")]
NO_LISTS = {"TI": "none", "PP": "none", "file__tensors": PLAIN_TENSORS}
FOUR_BUCKETS = [0, 0, 1, 1] * 2 + [2] * 8 + [3] * 16
WHOLE_BOARD = [bucket + 4 * (file > 3) for rank in range(8) for file in range(8) for bucket in [min(rank // 2, 3)]]


def variant(name, **changes):
    text = preset_text(name) if name in PRESETS else FILES[name].read_text()
    return parse_definition(with_changes(text, **{"width": 16} | changes), name)


# Each is a name, what the old net has otherwise, and what the new one has otherwise.
EXACT = {
    "width": ("caissa-15", {}, {"width": 40}),
    "width, in floats": ("bullet-multilayer", {}, {"width": 32}),
    "width of one layer": ("clover", {}, {"width": 32}),
    "dual": ("alexandria", {"L1__outputs": 8, "L2__outputs": 16}, {}),
    "odd units": ("hobbes", NO_LISTS | {"L1__outputs": 11, "L2__outputs": 29}, NO_LISTS),
    "added skip": ("stormphrax", NO_LISTS | {"L1__outputs": 8, "L2__outputs": 16}, NO_LISTS),
    "gate": ("viridithas", NO_LISTS | {"L1__outputs": 16, "L2__outputs": 32}, NO_LISTS),
    "joined skip": ("plentychess", NO_LISTS | {"L3__reads": ["SCReLU L2"]}, NO_LISTS),
    "CReLU to dual": ("alexandria", {"L1__activation": "CReLU"}, {}),
    "Stockfish's skip": (
        "stockfish-16",
        {
            "L1__outputs": 8,
            "L2__reads": ["square L1 0-6", "CReLU L1 0-6"],
            "output": ["L3", "L1 7"],
            "outputBuckets": 1,
            "L1__factorizer": "none",
        },
        {},
    ),
    "king buckets": ("bullet-buckets", {"kingMap": FOUR_BUCKETS}, {"kingMap": list(range(32))}),
    "from flat": ("bullet-simple", {}, {"kingMap": WHOLE_BOARD, "outputBuckets": 8, "FT__factorizer": {"clip": 1}}),
    "no mirror": (
        "bullet-buckets",
        {"kingMap": [rank // 2 for rank in range(8) for _ in range(4)]},
        {"kingMap": WHOLE_BOARD},
    ),
    "no factorizers": ("viridithas", NO_LISTS, NO_LISTS | {"FT__factorizer": "none", "L2__factorizer": "none"}),
    "perspectives": ("integral", {"perspectives": 1}, {"width": 24}),
    "all at once": (
        "stormphrax",
        NO_LISTS
        | {"FT__rows": "none", "kingMap": FOUR_BUCKETS, "outputBuckets": 2, "L1__outputs": 16, "L2__outputs": 32},
        {"width": 32},
    ),
}


def growth_of(name, old, new):
    growth = Growth(variant(name, **old), variant(name, **new))
    model = lively_model(growth.old)
    return growth, model, grown(model, growth, seed=1)


def evals_of(model, count=300):
    return reference.engine(pack(model), sample_examples(count, architecture=model.architecture))


@pytest.mark.parametrize("case", EXACT)
def test_the_evals_stay(case):
    growth, old, new = growth_of(*EXACT[case])
    assert list(growth.changes_of_evals()) == [] and len(set(evals_of(old))) > 100
    np.testing.assert_array_equal(evals_of(new), evals_of(old))
    before, after = (reference.forward(m, sample_examples(100, architecture=m.architecture)).logits for m in (old, new))
    np.testing.assert_allclose(after, before, atol=1e-5)


@pytest.mark.parametrize(
    "case", ["width", "width, in floats", "width of one layer", "odd units", "gate", "all at once"]
)
def test_every_new_part_has_a_gradient_within_three_steps(case):
    """At a rate that would take a weight hundreds of steps from zero to the first that is not rounded away."""
    growth, old, new = growth_of(*EXACT[case])
    ones = Model.untrained(growth.old, {name: np.ones_like(values) for name, values in old.weights.items()})
    is_new = {name: values == 0 for name, values in ones.changed(growth.new, growth.placed).weights.items()}
    with CpuDevice(threads=2) as device:
        harness = Harness(device, new, [sample_examples(2048, architecture=growth.new)])
        harness.train(3, rate=1e-5)
        after = harness.network.read_model()
    has_gradient, columns = {name: each > 0 for name, each in after.second_moments.items()}, after.weights["FT weights"]
    assert np.unique(columns, axis=2).shape == columns.shape, "twins must have parted"
    assert sum(each.any() for each in is_new.values()) >= 3
    for name in (name for name, each in is_new.items() if each.any()):
        new_columns = is_new[name].all(axis=(0, 1))
        assert has_gradient[name].any(axis=(0, 1))[new_columns].all(), name
        if name.startswith("L"):
            assert has_gradient[name].any(axis=(0, 2))[is_new[name].all(axis=(0, 2))].all(), name


def test_the_old_parts_keep_their_adam_state():
    growth, old, _ = growth_of(*EXACT["width"])
    old.second_moments["L1 weights"][:], old.steps["L1"] = 2, 7
    new = grown(old, growth, seed=1)
    assert new.steps["L1"] == 7
    assert new.second_moments["L1 weights"][0, :, 0].tolist() == ([2] * 8 + [0] * 12) * 2


def test_with_a_mirror_added_the_evals_stay_where_both_kings_are_on_the_kingside():
    growth, old, new = growth_of("bullet-simple", {}, {"kingMap": FOUR_BUCKETS})
    assert list(growth.changes_of_evals()) == ["kingMap adds mirroring"]
    rows = sample_examples(300, architecture=growth.old).features
    on_the_kingside = (((rows // 64 == 5) & (rows % 8 > 3)).sum(axis=(1, 2))) == 2
    assert on_the_kingside.mean() > 0.4
    np.testing.assert_array_equal((evals_of(new) == evals_of(old))[on_the_kingside], True)


@pytest.mark.parametrize(
    ("old", "new", "key", "least_share"),
    [
        ({}, {"kingMap": [*range(8), *[8, 9, 10, 11] * 2, *[12] * 16]}, "kingMap", 0.7),
        ({}, {"outputBuckets": 11}, "outputBuckets", 0.7),
        ({}, {"L1__weights__scale": 32}, "L1.weights.scale", 0),
        ({}, {"shift": 8}, "shift", 0),
    ],
)
def test_what_changes_the_evals_is_named(old, new, key, least_share):
    growth, before, after = growth_of("integral", old, new)
    assert [change.split()[0] for change in growth.changes_of_evals()] == [key]
    assert least_share <= np.mean(evals_of(after) == evals_of(before)) < 1
    assert np.corrcoef(evals_of(after), evals_of(before))[0, 1] > 0.7


@pytest.mark.parametrize(
    ("name", "old", "new", "facts"),
    [
        ("integral", {"width": 32}, {}, "width: 32 cannot shrink to 16"),
        ("integral", {}, {"outputBuckets": 4}, "outputBuckets: 8 cannot shrink to 4"),
        ("integral", {}, {"kingMap": FOUR_BUCKETS}, "kingMap's buckets: 12 cannot shrink to 4"),
        ("integral", {}, {"L2__outputs": 16}, "L2.outputs"),
        ("integral", {}, {"activation": "SCReLU"}, "activation: pairwise cannot become SCReLU"),
        ("integral", {}, {"evalScale": 400}, "evalScale"),
        ("integral", {}, {"L1__activation": "SCReLU"}, "L1.activation: it would lose the term `CReLU L1 0-15`"),
        ("stormphrax", {"L3__reads": ["CReLU L2"]}, {}, "L3.reads.* added to an old one"),
        ("stormphrax", {"L3__reads": ["CReLU L2", "dual L1"]}, {}, "L3.reads.* no place"),
        ("stormphrax", {}, NO_LISTS, "TI: it would lose its threats"),
        ("halogen", {}, {"TI__mutual": "once"}, "TI.mutual: the table's rows"),
    ],
)
def test_what_cannot_be_mapped_is_refused_by_its_key(name, old, new, facts):
    with pytest.raises(Misfit, match=facts):
        Growth(variant(name, **old), variant(name, **new))
