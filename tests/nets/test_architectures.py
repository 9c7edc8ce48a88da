"""Architecture files: the presets, one's own, and those that are refused."""

import pytest

from cudatrainer.nets.containers.sizes import file_size
from cudatrainer.nets.presets import CAISSA_15, PRESETS, architecture_spelled, preset_text, spelling
from tests.own_architectures import OWN, OWN_TEXTS, edited
from tests.support import ROOT, assert_refused, command, succeed, train_arguments


def read(text, folder, encoding="utf-8"):
    (folder / "own.yaml").write_bytes(text.encode(encoding))
    return architecture_spelled(spelling(folder / "own.yaml"))


def test_the_presets_have_their_published_sizes():
    sizes = [file_size(preset.with_width(32) if "bullet" in name else preset) for name, preset in PRESETS.items()]
    assert sizes[:7] == [75_703_872, 75_907_136, 50_367_040, 49_408, 492_672, 514_688, 84_150_848]
    assert len({*PRESETS.values(), CAISSA_15.with_width(1536)}) == len(PRESETS)  # they are values


@pytest.mark.parametrize("name", PRESETS)
def test_a_printed_preset_is_that_preset_at_any_width(tmp_path, name):
    assert read(succeed("printArch", name), tmp_path) == PRESETS[name]
    first_alike = {"stockfish-16.1": "stockfish-16", "stockfish-small": "stockfish-17.1"}.get(name, name)
    assert read(edited(name, width=96), tmp_path) == PRESETS[first_alike].with_width(96)
    assert f"`{name}`" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_how_a_file_is_saved_and_spelled_does_not_count(tmp_path, encoding):
    text = OWN_TEXTS["flat-mirrored"].replace("255 * 64", "16320").replace("CReLU", "crelu")
    assert read(f"# Mine\n\n{text}".replace("\n", "\r\n"), tmp_path, encoding) == OWN["flat-mirrored"]


def test_another_value_is_another_architecture(tmp_path):
    names = {read(edited("bullet-simple", evalScale=scale), tmp_path).name for scale in (400, 401, 402)}
    assert len(names) == 3


READS = {"L2__activation": None}


@pytest.mark.parametrize(
    ("preset", "changes", "facts"),
    [
        ("bullet-simple", {"width": 100}, ["width", "multiple of 8"]),
        ("bullet-simple", {"widht": 128}, ["widht", "width"]),
        ("bullet-simple", {"activation": "ReLU"}, ["activation", "CReLU", "SCReLU", "pairwise"]),
        ("bullet-simple", {"kingMap": [0] * 31}, ["kingMap", "32", "64", "31"]),
        ("bullet-simple", {"kingMap": [0, 2] * 16}, ["kingMap", "bucket 1"]),
        ("bullet-simple", {"kingMap": list(range(64))}, ["kingMap", "64 buckets", "32"]),
        ("bullet-simple", {"outputBuckets": 9}, ["outputBuckets", "8, 11, 16"]),
        ("bullet-simple", {"outputBuckets": 16, "splitByQueen": True}, ["outputBuckets", "32 buckets", "16"]),
        ("bullet-simple", {"evalScale": 0}, ["evalScale"]),
        ("bullet-simple", {"FT__factorizer": {"clip": 1}}, ["FT.factorizer", "kingMap"]),
        ("bullet-simple", {"FT__weights__scale": 255.5}, ["FT.weights.scale", "whole"]),
        ("bullet-simple", {"FT__biases__scale": 256}, ["FT.biases.scale", "255"]),
        ("bullet-simple", {"FT__weights__clip": "1 / 0"}, ["FT.weights.clip"]),
        ("bullet-simple", {"L1": None}, ["L1", "missing"]),
        ("bullet-simple", {"L1__outputs": 16}, ["L1.outputs", "`output`"]),
        ("bullet-simple", {"L1__activation": "CReLU"}, ["L1.activation", "last"]),
        ("bullet-simple", {"L1__factorizer": {"clip": 1}}, ["L1.factorizer", "one output bucket"]),
        ("bullet-buckets", {"L1__factorizer": {"clip": 2}}, ["L1.factorizer.clip", "1.98"]),
        ("bullet-simple", {"outputBuckets": [0] * 32}, ["outputBuckets", "0 to 32", "it has 32"]),
        ("bullet-simple", {"outputBuckets": [0] * 20 + [2] * 13}, ["outputBuckets", "bucket 1"]),
        ("bullet-simple", {"perspectives": 3}, ["perspectives", "1 to 2"]),
        ("bullet-simple", {"shift": 15}, ["shift", "up to 14"]),
        ("bullet-simple", {"activation": "SqrReLU", "ceiling": 2}, ["ceiling", "has none"]),
        ("bullet-simple", {"L1__weights__order": "transposed"}, ["L1.weights.order", "bucket-output-input"]),
        ("bullet-simple", {"file__tensors": ["FT weights"]}, ["file.tensors", "L1 biases"]),
        ("bullet-multilayer", {"L1__outputs": 33}, ["L1.outputs", "up to 32"]),
        ("bullet-multilayer", {"L2__outputs": 129}, ["L2.outputs", "up to 128"]),
        ("bullet-multilayer", {"L2": None}, ["L2", "missing"]),
        ("bullet-multilayer", {"L3": None}, ["L2.activation", "last"]),
        ("bullet-multilayer", {"L2__activation": "pairwise"}, ["L2.activation", "CReLU or SCReLU", "gate"]),
        ("bullet-multilayer", {"L2__activation": None}, ["L2.activation", "`reads`"]),
        ("bullet-multilayer", {"L2__activation": "gate", "L2__outputs": 7}, ["L2.activation", "even"]),
        ("bullet-multilayer", {"L3__reads": ["CReLU L2"]}, ["L2.activation", "leave it out"]),
        ("bullet-multilayer", READS | {"L3__reads": ["CReLU L3"]}, ["L3.reads", "earlier layer"]),
        ("bullet-multilayer", READS | {"L3__reads": ["CReLU L2 0-32"]}, ["L3.reads", "0-31"]),
        ("bullet-multilayer", READS | {"L3__reads": ["tanh L2"]}, ["L3.reads", "hardSwish"]),
        ("bullet-multilayer", READS | {"L3__reads": ["L2 + L1"]}, ["L3.reads", "32 and 16"]),
        ("bullet-multilayer", READS | {"L3__reads": ["L2 L1"]}, ["L3.reads", "such as"]),
        ("bullet-multilayer", READS | {"L3__reads": ["dual L2"] * 5}, ["L3.reads", "320 inputs", "256"]),
        ("bullet-multilayer", READS | {"L3__reads": ["CReLU L1"]}, ["L2", "nothing reads it"]),
        ("bullet-multilayer", {"output": ["L4"]}, ["output", "up to L3"]),
        ("caissa-15", {"L1__outputs": 15}, ["L2.weights.order", "15 inputs"]),
        ("caissa-15", {"L3__biases__scale": 1000}, ["L3.biases.scale", "times the weights' scale"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_what_cannot_be_trained_is_refused_with_its_key_and_a_remedy(tmp_path, preset, changes, facts):
    (tmp_path / "own.yaml").write_text(edited(preset, **changes))
    outcome = command(*train_arguments(tmp_path / "run", arch=tmp_path / "own.yaml"))
    assert_refused(outcome, "own.yaml, line ", *facts)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        ("", "empty"),
        ("# nothing", "kingMap"),
        ("width: [", "not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        (preset_text("bullet-simple") + "width: 64", "twice"),
        ("#" * 70_000, "too large"),
    ],
    ids=lambda value: value[:10],
)
def test_a_file_that_is_no_architecture_is_refused(tmp_path, text, fact):
    (tmp_path / "own.yaml").write_text(text)
    assert_refused(command("exportInference", tmp_path / "net.h", "--arch", tmp_path / "own.yaml"), "own.yaml", fact)


def test_an_unknown_name_lists_the_presets(tmp_path):
    assert_refused(command("printArch", "bullet"), *PRESETS)
    assert_refused(command(*train_arguments(tmp_path / "run", arch="bullet")), *PRESETS)
