"""Damaged nets, checkpoints, architectures and data give a result or an error: no traceback, and no huge allocation."""

import json
import shutil
import signal
import tracemalloc
from dataclasses import replace

import pytest

from tests.searching import search  # isort: split

from hypothesis import given
from hypothesis import strategies as draw

from cudatrainer.formats.exchange import read_any, write_any
from cudatrainer.nets.presets import preset_text
from tests.formats.test_bullet_state import golden_floats, write_state
from tests.support import GOLDEN, assert_refused, command, sample_records, succeed, train, train_arguments

pytestmark = [pytest.mark.long, pytest.mark.slow]

FEN = "4k3/8/8/8/8/8/4P3/4K3 w"
MOST_BYTES, MOST_SECONDS = 300 << 20, 120
# Headers and trailers lie at the ends, and a negative place counts from the last byte.
PLACES = draw.integers(-700, 100) | draw.integers(0, 2**24)
WORDS = draw.sampled_from([0, 1, 31, 32, 8192, 2**31 - 1, 2**31, 2**32 - 1, 0x7FC00000, 0x7F7FFFFF])
CONTENT = draw.binary(max_size=9) | WORDS.map(lambda word: word.to_bytes(4, "little"))
EDITS = draw.lists(
    draw.tuples(draw.sampled_from(["write", "write", "insert", "cut"]), PLACES, CONTENT), min_size=1, max_size=4
)
VALUES = draw.recursive(
    draw.none()
    | draw.booleans()
    | draw.integers(-2, 2)
    | draw.sampled_from([2**63, 10**400])
    | draw.floats()
    | draw.text(max_size=4),
    lambda inner: (
        draw.lists(inner, max_size=3) | draw.dictionaries(draw.sampled_from(["data", "LR", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def edited(content, edits):
    content = bytearray(content)
    for kind, place, new in edits:
        at = place % (len(content) + 1)
        content[at : {"write": at + len(new), "insert": at, "cut": None}[kind]] = new
    return bytes(content)


def survives(*arguments):
    """`command` lets any exception through but the errors that the user is meant to see."""
    signal.alarm(MOST_SECONDS)
    tracemalloc.start()
    try:
        outcome, peak = command(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        signal.alarm(0)
    assert outcome.status in (0, 1, 2) and peak < MOST_BYTES and "too little memory" not in outcome.err, outcome


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for arch in ("caissa-15", "caissa-12", "bullet-simple"):
        train(folder / arch, arch=arch, iterations=1, checkpointInterval=1024)
    succeed("convertCheckpoint", folder / "bullet-simple/bullet-simple.ckpt", folder / "circle", "--to", "circle")
    shutil.copy(GOLDEN / "bullet/multilayer.bin", folder)
    write_state(folder / "state", golden_floats())
    sample_records(2000).tofile(folder / "data.dat")
    for name in ("dataStats", "dumpData"):  # so that they are compiled before memory is traced
        succeed(name, folder / "data.dat")
    (folder / "shifted.dat").write_bytes((folder / "data.dat").read_bytes()[1:])
    command("dataStats", folder / "shifted.dat")  # and so are the readers that try what is no record
    succeed("evalNet", "--net", folder / "multilayer.bin", "--arch", "bullet-multilayer", FEN)
    return folder


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("caissa-15/caissa-15.pnn", None),
        ("caissa-12/caissa-12.pnn", None),
        ("multilayer.bin", "bullet-multilayer"),
        ("bullet-simple/bullet-simple.ckpt", None),
        ("circle", None),
    ],
)
@search(examples=15)
@given(edits=EDITS, loses_its_trailer=draw.booleans())
def test_nets_and_checkpoints(originals, tmp_path, name, arch, edits, loses_its_trailer):
    content, folder, flags = (originals / name).read_bytes(), emptied(tmp_path), ["--arch", arch] * bool(arch)
    (folder / "file").write_bytes(edited(content.partition(b"CUDATRNR")[0] if loses_its_trailer else content, edits))
    survives("evalNet", "--net", folder / "file", *flags, FEN)
    survives("inspectCheckpoint", folder / "file", *flags)
    survives("convertCheckpoint", folder / "file", folder / "out", "--to", "caissa", *flags)
    if name.endswith(("ckpt", "circle")):
        survives(*train_arguments(folder / "run", resume=folder / "file", iterations=1))


@search(examples=15)
@given(data=draw.data(), layout=draw.sampled_from(["caissa", "circle"]), value=VALUES)
def test_a_trailer_with_a_right_checksum_and_wrong_values(originals, tmp_path, data, layout, value):
    run = shutil.copytree(originals / "bullet-simple", emptied(tmp_path) / "bullet-simple")
    checkpoint = read_any(path := run / data.draw(draw.sampled_from(["bullet-simple.ckpt", "bullet-simple-best.ckpt"])))
    holder = trailer = json.loads(json.dumps(checkpoint.run))
    while True:
        key = data.draw(draw.sampled_from(sorted(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(draw.booleans())):
            break
        holder = holder[key]
    holder[key] = value
    if data.draw(draw.booleans()):
        del holder[key]
    write_any(path, replace(checkpoint, run=trailer), layout)
    survives("inspectCheckpoint", path)
    survives("convertCheckpoint", path, tmp_path / "out", "--to", "bin", "--arch", "bullet-simple")
    for start in ({"arch": "bullet-simple"}, {"resume": path}, {"resume": path, "restartSchedule": True}):
        survives(*train_arguments(run, **start, iterations=1))


@pytest.mark.parametrize(
    ("key", "value"), [("commands", {}), ("commands", ""), ("fingerprints", "ab"), ("settings", [])]
)
def test_a_trailer_with_the_wrong_kind_of_collection_is_refused(originals, tmp_path, key, value):
    checkpoint, path = read_any(originals / "bullet-simple" / "bullet-simple.ckpt"), tmp_path / "odd.ckpt"
    write_any(path, replace(checkpoint, run=checkpoint.run | {key: value}), "caissa")
    assert_refused(command(*train_arguments(tmp_path / "run", resume=path, iterations=1)), "odd.ckpt", "wrong type")


@search(examples=15)
@given(edits=EDITS, name=draw.sampled_from(["weights.bin", "velocity.bin"]))
def test_bullets_state(originals, tmp_path, edits, name):
    state = shutil.copytree(originals / "state", emptied(tmp_path) / "state")
    (state / name).write_bytes(edited((state / name).read_bytes(), edits))
    survives("convertCheckpoint", state, tmp_path / "out", "--to", "bin", "--arch", "bullet-multilayer")


@search(examples=60)
@given(data=draw.data(), preset=draw.sampled_from(["caissa-15", "bullet-simple", "bullet-multilayer"]))
def test_architecture_files(tmp_path, data, preset):
    words = preset_text(preset).split(" ")
    others = draw.sampled_from(
        [*words, "0,", "-1,", "1e999,", "nan,", "&a", "*a", "!!binary", "[", "{", "~", "\n", "\0"]
    )
    for _ in range(data.draw(draw.integers(1, 3))):
        words[data.draw(draw.integers(0, len(words) - 1))] = data.draw(others)
    (tmp_path / "own.yaml").write_text(" ".join(words))
    survives("exportInference", tmp_path / "out.h", "--arch", tmp_path / "own.yaml")


@search(examples=8)
@given(edits=EDITS)
def test_training_records(originals, tmp_path, edits):
    (path := emptied(tmp_path) / "data.dat").write_bytes(edited((originals / "data.dat").read_bytes(), edits))
    survives("dataStats", path)
    survives("dumpData", path, "--limit", 50)
    survives(*train_arguments(tmp_path / "run", arch="bullet-simple", data=path, iterations=1))
