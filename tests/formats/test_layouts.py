"""The bytes of each format, and the way from each to the others."""

import json
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.formats import circle
from cudatrainer.formats.exchange import read_any
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.model import Model, pack, unpack
from tests.formats.patterned import patterned_model
from tests.formula_net import formula_net
from tests.support import SHARED, assert_refused, assert_same_model, assert_same_tensors, caissa, command, train

ONERT_EXAMPLE = bytes.fromhex(
    "AD010100 28000000 3C000000 50000000 02000000"
    "1C000000 24000000 0000803F 000000C0 0000003F"
    "30000000 38000000 0000803E 000080BE 0000403F"
    "44000000 4C000000 0000803D 0000003E 0000C03F"
    "07000000 00000000"
)
WEIGHTS, FIRSTS, SECONDS = [[1, -2], [0.5]], [[0.25, -0.25], [0.75]], [[0.0625, 0.125], [1.5]]


def tensors(lists):
    return [np.array(values, np.float32) for values in lists]


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def convert(source, target, layout):
    assert command("convertCheckpoint", source, target, "--to", layout).status == 0
    return target.read_bytes()


@pytest.mark.parametrize("name", ["caissa-1.ckpt", "trailer-1.ckpt", "circle-1.ckpt"])
def test_stored_checkpoints_open_whole_and_train_on(files, name):
    checkpoint = read_any(files / name)
    assert checkpoint.positions == 3072
    assert_same_model(checkpoint.model, patterned_model())
    train(files / "run", resume=files / name, iterations=1)
    run = read_any(files / "run/run.ckpt").run
    assert (run["settings"]["bucketLeak"], run["iterations"]) == ((0, 1) if name == "caissa-1.ckpt" else (0.25, 4))


def test_the_stored_net_opens_whole(files):
    assert_same_tensors(read_net(files / "net-15.pnn").tensors, pack(patterned_model()).tensors)


def test_the_checkpoint_is_caissas_with_a_trailer_after_it(files):
    expected = struct.pack("<IIIIQ", 0x43434B50, 1, 4, 0, 3072)
    model, all_sizes = patterned_model(), [(25344, 32, 1), (32, 16, 8), (16, 32, 8), (32, 1, 8)]
    for layer, sizes in zip(model.architecture.topology.layers, all_sizes, strict=True):
        expected += struct.pack("<IIIIQ", *sizes, 0, model.steps[layer.name])
        for arrays in model.floats:
            expected += np.concatenate([arrays[tensor.name] for tensor in layer.tensors], axis=1).tobytes()
    assert convert(files / "caissa-1.ckpt", files / "plain", "caissa") == expected
    content = convert(files / "trailer-1.ckpt", files / "ours", "caissa")
    text = content[len(expected) + 16 : -12]
    expected += b"CUDATRNR" + struct.pack("<II", 1, len(text)) + text
    assert content == expected + struct.pack("<I", zlib.crc32(expected)) + b"CUDATRNR"
    assert json.loads(text)["cursor"] == [0, 3072]


def test_format_14_loads_and_a_net_survives_being_unpacked(tmp_path):
    net = formula_net(1024)
    write_net(tmp_path / "new.pnn", net)
    content = (tmp_path / "new.pnn").read_bytes()
    (tmp_path / "old.pnn").write_bytes(content[:4] + b"\x0e\0\0\0" + b"ignored!" * 7 + content[64:])
    assert_same_tensors(pack(unpack(read_net(tmp_path / "old.pnn"))).tensors, net.tensors)
    assert "format 14" in command("inspectCheckpoint", tmp_path / "old.pnn").out


def test_a_round_trip_through_circle_loses_nothing(files):
    assert convert(files / "trailer-1.ckpt", files / "there", "circle") == (files / "circle-1.ckpt").read_bytes()
    assert convert(files / "there", files / "back", "caissa") == (files / "trailer-1.ckpt").read_bytes()
    assert convert(files / "there", files / "net", "pnn") == (files / "net-15.pnn").read_bytes()
    assert_refused(command("convertCheckpoint", files / "back", files / "back", "--to", "pnn"), files / "back", "input")
    assert_refused(command("convertCheckpoint", files / "back", files, "--to", "circle"), files, "folder")


@pytest.mark.parametrize("moments", ["adam", "none, as onert says it", "none, as onert-micro says it"])
def test_a_circle_file_alone_imports(files, moments):
    found = circle.read_circle(files / "circle-1.ckpt")[0]._replace(epoch=3)
    content = b"".join(circle.encode(found if moments == "adam" else found._replace(moments=None)))
    (files / "alone").write_bytes(content[:4] + bytes(4) + content[8:] if "micro" in moments else content)
    checkpoint = read_any(files / "alone")
    assert (checkpoint.positions, checkpoint.run) == (3 * 2097152, None)
    stored = patterned_model()
    expected = replace(stored, steps=dict.fromkeys(stored.steps, 8))
    assert_same_model(checkpoint.model, expected if moments == "adam" else Model.untrained(caissa(32), stored.weights))


def test_the_circle_writer_reproduces_onerts_example():
    example = circle.Circle(tensors(WEIGHTS), (tensors(FIRSTS), tensors(SECONDS)), step=7, epoch=0)
    assert b"".join(circle.encode(example)) == ONERT_EXAMPLE and len(ONERT_EXAMPLE) == 88


@pytest.mark.skipif(not SHARED.is_dir(), reason="the runtimes' sample files cannot be shipped")
def test_the_circle_reader_opens_the_runtimes_samples(tmp_path):
    paths = [SHARED / "foreign" / f"onert-{name}.ckpt" for name in ("generated-adam", "generated-sgd", "micro-sample")]
    adam, sgd, micro = (circle.read_circle(path)[0] for path in paths)
    assert (lists(adam.weights), *map(lists, adam.moments), adam.step) == (WEIGHTS, FIRSTS, SECONDS, 7)
    assert (lists(sgd.weights), sgd.moments) == (WEIGHTS, None)
    assert ([tensor.size for tensor in micro.weights], micro.moments) == ([0, 12, 4, 0], None)
    assert all("network: not Caissa's" in command("inspectCheckpoint", path).out for path in paths)


def test_another_networks_circle_file_is_described_but_not_imported(tmp_path):
    (tmp_path / "other").write_bytes(ONERT_EXAMPLE)
    assert "tensors: 2, of 2, 1 floats" in command("inspectCheckpoint", tmp_path / "other").out
    assert_refused(command("convertCheckpoint", tmp_path / "other", tmp_path / "x", "--to", "pnn"), "another network")


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("net-15.pnn", ["format 15", "width: 32", "no checksum"]),
        ("caissa-1.ckpt", ["without a trailer", "positions: 3072", "FT: 25344 x 32 x 1, 7 Adam steps"]),
        ("trailer-1.ckpt", ["bucketLeak: 0.25", "structure and checksum"]),
        ("circle-1.ckpt", ["with a side file", "step: 8", "structure and checksum"]),
    ],
)
def test_inspect_checkpoint(files, name, facts):
    out = command("inspectCheckpoint", files / name).out
    assert [fact for fact in facts if fact not in out] == []
