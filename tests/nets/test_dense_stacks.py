"""Dense stacks against values that owe nothing to the trainer: other trainers', and engines' arithmetic written out."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from cudatrainer.diagnostics import reference
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.definition import parse_definition
from tests.formula_net import hashed_net
from tests.own_architectures import STACK_TEXTS, edited
from tests.support import assert_refused, command, eval_net, golden_evals, read_table, succeed

INPUTS = Path(__file__).parent / "inputs"


def largest_miss(net, arch, expected):
    found = eval_net(net, "--arch", arch, fens=INPUTS / expected)
    pairs = list(zip(found, read_table(INPUTS / expected), strict=True))
    assert len(pairs) == 40
    return max(abs(int(own["eval"]) - int(other["eval"])) for own, other in pairs)


@pytest.mark.parametrize(
    ("net", "arch", "allowed"),
    [
        ("squared-relu.bin", INPUTS / "squared-relu.yaml", 0),
        ("width-16.bin", "bullet-simple", 0),
        ("raw.bin", "bullet-simple", 2),  # its floats are rounded on loading
        ("float-8-16-1.bin", INPUTS / "float-8-16-1.yaml", 1),
    ],
    ids=lambda value: value if str(value).endswith(".bin") else "",
)
def test_a_file_of_bullets_gives_its_evals(net, arch, allowed):
    assert largest_miss(INPUTS / net, arch, f"{net}.expected.tsv") <= allowed


def test_so_does_a_net_of_one_perspective(tmp_path):
    (arch := tmp_path / "own.yaml").write_text(edited("bullet-simple", perspectives=1))
    assert largest_miss(INPUTS / "one-perspective.bin", arch, "one-perspective.bin.expected.tsv") == 0
    outcome = command(
        "evalNet", "--net", INPUTS / "one-perspective.bin", "--arch", "bullet-simple", "8/k7/8/8/8/8/K7/8 w"
    )
    assert_refused(outcome, "perspectives")


def test_so_does_a_state_with_factorised_inputs(tmp_path):
    shutil.unpack_archive(INPUTS / "factorised-state.zip", state := tmp_path / "state")
    arch, net = INPUTS / "factorised-state.yaml", tmp_path / "state.bin"
    succeed("convertCheckpoint", state, net, "--to", "bin", "--arch", arch)
    assert largest_miss(net, arch, "factorised-state.expected.tsv") == 0


def evals_of(text, reaches, folder):
    """Returns a hashed net, and its rows of evalNet on the golden positions."""
    (arch := folder / "own.yaml").write_text(text)
    write_net(folder / "net.bin", net := hashed_net(parse_definition(text, arch), reaches))
    return net, eval_net(folder / "net.bin", "--arch", arch)


class Arithmetic:
    """The integers of a net on the golden positions."""

    def __init__(self, net):
        self._tensors = {name: values.astype(np.int64) for name, values in net.tensors.items()}
        examples = golden_evals(net.architecture)[1]
        self._buckets = examples.output_buckets
        self._accumulators = reference.accumulate(net.architecture.topology, self._tensors, examples)

    def pairs(self, top, shift):
        first, second = np.split(self._accumulators.clip(0, top), 2, axis=2)
        return (first * second >> shift).reshape(len(first), -1)

    def products(self, layer, *inputs):
        return np.einsum("pi,pio->po", np.hstack(inputs), self._tensors[f"{layer} weights"][self._buckets])

    def biases(self, layer):
        return self._tensors[f"{layer} biases"][self._buckets, 0]

    def sums(self, layer, *inputs):
        return self.products(layer, *inputs) + self.biases(layer)


def as_stockfish(net):
    y = net.sums("L1", net.pairs(127, 7))
    z = net.sums("L2", np.minimum(y[:, :15] ** 2 >> 19, 127), (y[:, :15] >> 6).clip(0, 127))
    return net.sums("L3", (z >> 6).clip(0, 127))[:, 0] + np.trunc(y[:, 15] * 9600 / 8128)


def as_stormphrax(net):
    z = (net.products("L1", net.pairs(255, 9)) >> 2) + net.biases("L1")
    h1 = np.hstack([z.clip(0, 4096) << 6, np.minimum(z * z, 1 << 24) >> 6])
    return net.sums("L3", net.sums("L2", h1 >> 6).clip(0, 1 << 18) + h1)[:, 0]


@pytest.mark.parametrize(
    ("name", "reaches", "arithmetic"),
    [
        ("square-and-skip", (20, 100, 127, 4000, 50, 4000, 100, 4000), as_stockfish),
        ("wide-dual", (40, 200, 127, 2048, 20, 131072, 60, 8000000), as_stormphrax),
    ],
)
def test_a_stack_in_integers_gives_its_engines_raw_output(tmp_path, name, reaches, arithmetic):
    net, found = evals_of(STACK_TEXTS[name], reaches, tmp_path)
    assert [int(row["raw"]) for row in found] == arithmetic(Arithmetic(net)).tolist()
    assert len({row["raw"] for row in found}) > 100
