"""exportInference's header, compiled, against evalNet."""

import shutil
import subprocess

import pytest

from cudatrainer.diagnostics.harness import lively_model
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.model import pack
from cudatrainer.nets.presets import PRESETS
from tests.formats.compiled_header import SOURCE, STRICTLY, built, outputs_of
from tests.own_architectures import OWN, arch_flag
from tests.support import eval_net, succeed

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="it needs g++")
LIKE_STOCKFISH_16 = "stockfish-16.1", "stockfish-17.1", "stockfish-small"


@pytest.mark.parametrize("name", [*(name for name in PRESETS if name not in LIKE_STOCKFISH_16), *OWN])
def test_it_gives_eval_nets_integers(tmp_path, name):
    model, arch = lively_model((PRESETS | OWN)[name].with_width(64)), arch_flag(name, tmp_path)
    if name == "caissa-12":  # so that some games look decided, either way
        model.weights["L1 biases"][2:4, 0, 0] = 20, -20
    write_net(net := tmp_path / "net", pack(model))
    succeed("exportInference", tmp_path / "nnue.h", "--arch", arch, "--accumulatorSize", 64)
    subprocess.run(["g++", "-xc++", *STRICTLY, "-fsyntax-only", "-I", tmp_path, SOURCE], check=True)
    program, expected = built(tmp_path, "-O1"), eval_net(net, "--arch", arch)
    lines = outputs_of(program, net, (row["fen"] for row in expected))
    assert [line[:2] for line in lines] == [[row["raw"], row["eval"]] for row in expected]
    assert {line[2] for line in lines} == {"0", "1"}
    assert len({row["raw"] for row in expected}) > 100
    assert name != "caissa-12" or {"19999", "-19999"} < {row["eval"] for row in expected}

    net.write_bytes(net.read_bytes()[:-100])
    assert subprocess.run([program, net], input="").returncode == 3


def test_a_net_gives_it_the_architecture_and_the_width(tmp_path):
    write_net(tmp_path / "net.pnn", pack(lively_model(PRESETS["caissa-12"].with_width(32))))
    succeed("exportInference", tmp_path / "of_net.h", "--net", tmp_path / "net.pnn")
    succeed("exportInference", tmp_path / "of_flags.h", "--arch", "caissa-12", "--accumulatorSize", 32)
    assert (tmp_path / "of_net.h").read_text() == (tmp_path / "of_flags.h").read_text()
