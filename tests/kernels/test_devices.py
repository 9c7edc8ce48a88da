"""The kernels of each device, through the code that training uses."""

import hashlib

import numpy as np
import pytest

from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import check_kernels, check_steps
from cudatrainer.diagnostics.rig import Rig, lively_model, random_examples
from cudatrainer.evaluation import Evaluator
from cudatrainer.formats.pnn import write_net
from cudatrainer.model import pack, quantize
from kernels.common import Shape
from tests.formula_net import SHA256, formula_net
from tests.support import GOLDEN, command, golden_evals, sample_examples


def failures(checks):
    checks = list(checks)
    assert checks
    return [check for check in checks if not check.passed]


@pytest.mark.parametrize(
    ("shape", "positions"),
    [
        (Shape(32), 1),
        (Shape(96), 129),
        (Shape(64, buckets=3, variants=16), 700),
        (Shape(32, buckets=1, variants=1), 5000),  # every spill slab, and segments of several chunks
        (Shape(1568, buckets=1, variants=2), 150),  # more than one panel of L1
    ],
    ids=str,
)
def test_kernels_match_the_reference(device, shape, positions):
    model, examples = lively_model(shape), random_examples(shape, positions)
    assert failures(check_kernels(Rig(device, model, [examples]), model, examples)) == []


def test_kernels_match_the_reference_at_full_width_on_real_positions(device):
    model, examples = lively_model(Shape()), sample_examples(1000, bucket_leak=0.5)
    assert failures(check_kernels(Rig(device, model, [examples]), model, examples)) == []


def test_steps_repeat_and_match_the_cpu(device):
    model, batches = lively_model(Shape(64)), [sample_examples(600), random_examples(Shape(64), 600)]
    with CpuDevice(threads=3) as peer:
        assert failures(check_steps(Rig(device, model, batches), model, batches, peer)) == []


def test_weights_stop_at_their_clips(device):
    model = lively_model(Shape(32))
    rig = Rig(device, model, [sample_examples(300)])
    rig.train(1, rate=100)
    ft, *dense = (np.abs(layer.weights) for layer in rig.network.read_model())
    assert (ft[0, :-769].max(), ft[0, -769:-1].max(), ft[0, -1].max()) == (6, np.float32(0.99), 6)
    assert [layer[:, :-1].max() for layer in dense] == list(np.float32(reference.WEIGHT_CLIPS[1:]))
    assert [layer[:, -1].max() for layer in dense] == [64] * 3


def test_accumulators_wrap_as_in_the_engine(device):
    net, examples = pack(lively_model(Shape(32))), sample_examples(200)
    net.ft[:] = np.random.default_rng(1).choice([-32768, -32700, -90, 90, 32700, 32767], net.ft.shape)
    np.testing.assert_array_equal(Evaluator(device, net).raw_outputs(examples), reference.engine(net, examples))


def test_the_formula_net_gives_the_golden_outputs(device_name, tmp_path):
    write_net(tmp_path / "formula.pnn", formula_net())
    assert hashlib.sha256((tmp_path / "formula.pnn").read_bytes()).hexdigest() == SHA256
    flags = "--net", tmp_path / "formula.pnn", "--fens", GOLDEN / "evals.tsv", "--device", device_name
    expected = ["\t".join(list(row.values())[:4]) for row in golden_evals()[0]]
    assert command("evalNet", *flags).out.splitlines() == ["fen\tvariant\traw\teval", *expected]


def test_halves_round_away_from_zero():
    values = np.array([0.5, 1.5, 2.5, np.nextafter(np.float32(0.5), 0), 8388607.5], np.float32)
    assert quantize(values, 1).tolist() == (-quantize(-values, 1)).tolist() == [1, 2, 3, 0, 8388608]
