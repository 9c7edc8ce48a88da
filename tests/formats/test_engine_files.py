"""Nets in the files of Caissa 1.26 and of bullet, against values from their own code."""

import hashlib

import numpy as np
import pytest

from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.presets import PRESETS
from tests.formula_net import FORMAT_12_SHA256, formula_net
from tests.support import GOLDEN, assert_refused, command, eval_net, read_table, succeed, train

BULLETS = "simple", "buckets", "multilayer"
FEN = "4k3/8/8/8/8/8/4P3/4K3 w"


def column(rows, name):
    return [row[name] for row in rows]


def test_format_12_has_the_golden_bytes_and_outputs(device_name, tmp_path):
    write_net(net := tmp_path / "12.pnn", formula_net(preset="caissa-12"))
    assert hashlib.sha256(net.read_bytes()).hexdigest() == FORMAT_12_SHA256
    assert column(eval_net(net, "--device", device_name), "raw") == column(read_table(GOLDEN / "format-12.tsv"), "raw")


def test_format_12_is_written_back_as_it_was(tmp_path):
    write_net(net := tmp_path / "12.pnn", formula_net(64, "caissa-12"))
    succeed("convertCheckpoint", net, tmp_path / "copy.pnn", "--to", "pnn")
    train(tmp_path / "run", net=net, accumulatorSize=None, iterations=0)
    assert (tmp_path / "copy.pnn").read_bytes() == (tmp_path / "run/run.pnn").read_bytes() == net.read_bytes()


def test_format_12_that_is_cut_to_a_narrower_size_is_refused(tmp_path):
    for width in (32, 64):
        write_net(tmp_path / f"{width}.pnn", formula_net(width, "caissa-12"))
    (tmp_path / "cut.pnn").write_bytes((tmp_path / "64.pnn").read_bytes()[: (tmp_path / "32.pnn").stat().st_size])
    assert_refused(command("evalNet", "--net", tmp_path / "cut.pnn", FEN), "cut.pnn", "header")


@pytest.mark.parametrize("name", BULLETS)
def test_bullets_nets_give_the_golden_outputs(device_name, name):
    found = eval_net(GOLDEN / f"bullet/{name}.bin", "--arch", f"bullet-{name}", "--device", device_name)
    expected = read_table(GOLDEN / f"bullet/{name}.tsv")
    assert column(found, "fen") == column(expected, "fen")
    if name == "multilayer":
        logits = np.array(column(found, "raw"), float) / 2**20
        np.testing.assert_allclose(logits, np.array(column(expected, "logit"), float), rtol=0, atol=1e-5)
    else:
        assert [(row["raw"], row["eval"]) for row in found] == [(row["raw"], row["eval"]) for row in expected]


@pytest.mark.parametrize("name", BULLETS)
def test_bullets_nets_are_written_back_as_they_were(tmp_path, name):
    net, arch = GOLDEN / f"bullet/{name}.bin", f"bullet-{name}"
    succeed("convertCheckpoint", net, tmp_path / "copy.bin", "--to", "bin", "--arch", arch)
    train(tmp_path / "run", net=net, arch=arch, accumulatorSize=None, iterations=0)
    succeed("convertCheckpoint", tmp_path / "run/run.ckpt", tmp_path / "packed.bin", "--to", "bin")
    for path in ("copy.bin", "run/run.bin", "packed.bin"):
        assert (tmp_path / path).read_bytes() == net.read_bytes()


def test_bullets_padding_may_be_anything_or_missing(tmp_path):
    content = (GOLDEN / "bullet/simple.bin").read_bytes()
    expected = eval_net(GOLDEN / "bullet/simple.bin", "--arch", "bullet-simple")
    for padding in (b"", bytes(62)):
        (tmp_path / "net.bin").write_bytes(content[:-62] + padding)
        assert eval_net(tmp_path / "net.bin", "--arch", "bullet-simple") == expected


def test_a_first_weight_that_looks_like_circles_magic_is_a_weight(tmp_path):
    (tmp_path / "net.bin").write_bytes(b"\xad\x01\x01\x00" + (GOLDEN / "bullet/simple.bin").read_bytes()[4:])
    assert len(eval_net(tmp_path / "net.bin", "--arch", "bullet-simple")) == 165


def test_a_net_without_a_header_needs_its_architecture_and_a_size_that_fits(tmp_path):
    net = GOLDEN / "bullet/simple.bin"
    assert_refused(command("evalNet", "--net", net, FEN), "simple.bin", "--arch")
    (tmp_path / "long.bin").write_bytes(net.read_bytes() + bytes(1000))
    outcome = command("evalNet", "--net", tmp_path / "long.bin", "--arch", "bullet-simple", FEN)
    assert_refused(outcome, "50408 bytes", "width 32 has 49408", "width 40 has 61696")
    assert_refused(command("evalNet", "--net", net, "--arch", "bullet-buckets", FEN), "width 8 has 123200")


def test_a_float_that_is_not_finite_is_refused(tmp_path):
    net = read_net(GOLDEN / "bullet/multilayer.bin", PRESETS["bullet-multilayer"])
    net["L2 biases"][1, 0, 2] = np.nan
    write_net(tmp_path / "net.bin", net)
    assert_refused(command("evalNet", "--net", tmp_path / "net.bin", "--arch", "bullet-multilayer", FEN), "L2 biases")
