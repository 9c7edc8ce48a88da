"""What `.nnue` files hold, and what is refused on the way in and out."""

import struct

import numpy as np
import pytest

from cudatrainer.diagnostics.harness import lively_model
from cudatrainer.formats import leb128
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.model import PackedNet, pack
from cudatrainer.nets.presets import PRESETS, architecture_spelled, spelling
from tests.own_architectures import edited
from tests.support import assert_refused, assert_warned, command, eval_net, same_bytes, succeed


def narrow(version, width=32):
    return PRESETS[f"stockfish-{version}"].with_width(width)


def written(path, version, width=32):
    write_net(path, pack(lively_model(narrow(version, width))))
    return path


def test_leb128_is_the_shortest():
    values = np.int32([0, 63, 64, -64, -65, 8191, 8192, -8192, -8193, 2**31 - 1, -(2**31)])
    content = b"".join(leb128.block_of([values])[1:])
    assert content.hex(" ") == "00 3f c0 00 40 bf 7f ff 3f 80 c0 00 80 40 ff bf 7f ff ff ff ff 07 80 80 80 80 78"
    leb128.decode_into(content, [found := np.empty_like(values)])
    assert found.tolist() == values.tolist()
    for tensor, problem in ((np.empty(11, np.int16), "fit"), (np.empty(12, np.int32), "few"), (found[1:], "many")):
        with pytest.raises(ValueError, match=problem):
            leb128.decode_into(content, [tensor])


@pytest.mark.parametrize("version", ["15.1", "16", "18", "19"])
def test_a_net_of_any_width_is_known_by_its_hashes(tmp_path, version):
    path = written(tmp_path / "net", version, 64)
    assert read_net(path).architecture == narrow(version, 64)
    assert f"arch: stockfish-{version}\nwidth: 64" in succeed("inspectCheckpoint", path)


def test_a_changed_width_has_the_hash_of_an_engine_of_that_width():
    def header(architecture):
        return architecture.layout.container.header(architecture.topology)

    assert header(narrow("15.1", 3072))[:8] == struct.pack("<II", 0x7AF32F20, 0x1C1020F2)


def changed_at(place):
    return lambda content: content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


DAMAGES = {
    "cut in the header": (lambda content: content[:14], "cut short"),
    "cut in a table": (lambda content: content[:5000], "cut short"),
    "cut by a byte": (lambda content: content[:-1], "cut short"),
    "a byte more": (lambda content: content + b"\0", "too long"),
    "another hash": (changed_at(5), "unknown hash"),
    "another version": (changed_at(0), "known version"),
    "a stack's hash": (changed_at(-4 - 16 * 36 - 32 * 36 - 36), "hash before the L1 biases"),
}


@pytest.mark.parametrize("version", ["15.1", "18"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, version, damage):
    path, (change, cause) = written(tmp_path / "net.nnue", version), DAMAGES[damage]
    path.write_bytes(change(path.read_bytes()))
    assert_refused(command("evalNet", "--net", path, "8/8/8/8/8/8/8/K6k w"), path, cause)


@pytest.mark.parametrize("version", ["15.1", "17.1", "19"])
@pytest.mark.parametrize("layout", ["caissa", "circle"])
def test_a_net_returns_from_a_checkpoint(tmp_path, version, layout):
    """17.1 has the shapes of 15.1, so its checkpoint must say which it is."""
    net = written(tmp_path / "net.nnue", version)
    succeed("convertCheckpoint", net, tmp_path / "floats.ckpt", "--to", layout, "--arch", f"stockfish-{version}")
    succeed("convertCheckpoint", tmp_path / "floats.ckpt", tmp_path / "again.nnue", "--to", "nnue")
    assert same_bytes(net, tmp_path / "again.nnue")


def test_a_net_converts_to_another_versions_file(tmp_path):
    net, out = written(tmp_path / "net.nnue", "15.1"), tmp_path / "16.nnue"
    succeed("convertCheckpoint", net, out, "--to", "nnue", "--arch", "stockfish-16")
    assert b"COMPRESSED_LEB128" in out.read_bytes() and eval_net(out) == eval_net(net)


def test_only_stockfishs_networks_become_nnue_files(tmp_path):
    write_net(net := tmp_path / "net.pnn", PackedNet.zeros(PRESETS["caissa-15"].with_width(32)))
    assert_refused(command("convertCheckpoint", net, tmp_path / "out.nnue", "--to", "nnue"), "caissa-15", "pnn")
    assert list(tmp_path.iterdir()) == [net]


def converted(tmp_path, version, **tensors):
    net = PackedNet.zeros(narrow(version, 128))
    for name, (place, value) in tensors.items():
        net[name.replace("_", " ")][..., place] = value
    write_net(tmp_path / "net.nnue", net)
    arguments = tmp_path / "net.nnue", tmp_path / "out.nnue", "--to", "nnue", "--arch", f"stockfish-{version}"
    (tmp_path / "out.nnue").unlink(missing_ok=True)
    return command("convertCheckpoint", *arguments)


@pytest.mark.parametrize(
    ("version", "tensor", "place", "limit", "without_it"),
    [("18", "L1_biases", 15, 223696, "19"), ("small", "FT_biases", 7, 16383, "16.1")],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_net_beyond_a_limit_of_its_engine_is_not_written(tmp_path, version, tensor, place, limit, without_it, sign):
    assert converted(tmp_path, version, **{tensor: (place, sign * limit)}).status == 0
    assert_refused(converted(tmp_path, version, **{tensor: (place, sign * (limit + 1))}), f"limit of {limit:,}")
    assert not (tmp_path / "out.nnue").exists()
    assert converted(tmp_path, without_it, **{tensor: (place, sign * (limit + 1))}).status == 0


def test_four_products_beyond_int16_are_a_warning(tmp_path):
    """Each input is 126, and 4 * 126 * 65 is the last that fits."""
    full = {"FT_biases": (slice(None), 127)}
    assert converted(tmp_path, "15.1", L1_weights=(3, 65), **full).err == ""
    assert converted(tmp_path, "16", L1_weights=(3, 66), **full).err == ""
    assert_warned(converted(tmp_path, "15.1", L1_weights=(3, 66), **full), "L1's sum of four products", "33,264")
    assert (tmp_path / "out.nnue").exists()


@pytest.mark.parametrize(
    ("changes", "key", "remedy"),
    [
        ({"kingMap": [0] * 32}, "FT.rows", "two by two"),
        ({"TI__victims": ["PNR", "PP", "P", "P", "P", "P"]}, "TI.victims", "victims of P, N, B, R, Q and K"),
        ({"PP__weights__scale": 255}, "PP.weights.scale", "256"),
        ({"psqt__scale": 0.5}, "psqt.scale", "whole number"),
        ({"file__alignment": 64}, "file.alignment", "only 1"),
        ({"file__header": 7}, "file.version", "leave it out"),
        ({"file__featureHash": "CB685B13"}, "file.featureHash", "0x"),
        ({"file__tensors": ["FT weights", "FT biases"]}, "file.tensors", "PP psqt"),
        ({"limits": {"skip": 0}}, "limits.skip", "from 1"),
    ],
)
def test_a_wrong_key_is_refused_with_what_would_work(tmp_path, changes, key, remedy):
    (path := tmp_path / "own.yaml").write_text(edited("stockfish-19", **changes))
    assert_refused(command("printArch", path), key, remedy)


def test_an_own_architecture_with_other_layers_has_its_own_hash(tmp_path):
    (arch := tmp_path / "own.yaml").write_text(edited("stockfish-16", width=32, L2__outputs=64))
    write_net(net := tmp_path / "net.nnue", pack(lively_model(architecture_spelled(spelling(arch)))))
    assert_refused(command("inspectCheckpoint", net), "unknown hash", "--arch")
    assert len({row["raw"] for row in eval_net(net, "--arch", arch)}) > 100
