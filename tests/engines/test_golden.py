"""Each engine's formula net at full width, against what the built engine has made of the same bytes."""

import csv
import hashlib
import shutil

import pytest

from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.likeness import have_one_file
from tests.engines.formula_nets import FILES, formula_net
from tests.formats.compiled_header import built, outputs_of
from tests.support import GOLDEN, eval_net, succeed

pytestmark = pytest.mark.long

BUILT = sorted(path.stem for path in (GOLDEN / "engines").glob("*.tsv") if path.stem in FILES)
# How many of the evals may be off by 1. Engines add up a float layer in lanes, so its last bit may differ.
INEXACT = {"clover": 0, "renegade": 0, "stormphrax": 0, "halogen": 8, "pawnocchio": 13}
QUICK = "plentychess", "stormphrax"


def golden(name):
    lines = (GOLDEN / "engines" / f"{name}.tsv").read_text().splitlines()
    return lines[1], list(csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t"))


@pytest.mark.parametrize("engine", [pytest.param(e, marks=() if e in QUICK else pytest.mark.slow) for e in BUILT])
def test_the_file_and_the_evals_are_the_engines(tmp_path, engine):
    (facts, expected), net, path = golden(engine), formula_net(engine), tmp_path / "net.bin"
    write_net(path, net)
    assert f"{path.stat().st_size} bytes, SHA-256 {hashlib.sha256(path.read_bytes()).hexdigest()}" in facts
    assert have_one_file(net, read_net(path, net.architecture))
    found = eval_net(path, "--arch", FILES[engine])
    misses = [abs(int(own["eval"]) - int(other["eval"])) for own, other in zip(found, expected, strict=True)]
    assert max(misses) <= 1 and sum(misses) <= INEXACT.get(engine, 2)

    if not shutil.which("g++"):
        pytest.skip("the C header needs g++")
    succeed("exportInference", tmp_path / "nnue.h", "--arch", FILES[engine])
    lines = outputs_of(built(tmp_path, "-O1"), path, (row["fen"] for row in found))
    assert [line[:2] for line in lines] == [[row["raw"], row["eval"]] for row in found]
    path.unlink()


def test_eval_net_prints_the_rows_as_the_engine_numbers_them(tmp_path):
    write_net(tmp_path / "net.bin", formula_net("stormphrax", 8))
    found = eval_net(tmp_path / "net.bin", "--arch", FILES["stormphrax"], "--rows")
    expected = golden("features-59808")[1]
    assert len(expected) > 3 and len(expected[0]) == 7
    assert [{key: own[key] for key in row} for own, row in zip(found, expected, strict=False)] == expected


@pytest.mark.parametrize("engine", FILES)
def test_each_file_says_how_it_was_checked(engine):
    first, second, *_ = FILES[engine].read_text().splitlines()
    assert second.startswith("# Checked against the built engine" if engine in BUILT else "# Only read")
    commit = first.removesuffix(".").split()[-1]
    assert engine not in BUILT or f"{engine} {commit}:" in (GOLDEN / "engines" / f"{engine}.tsv").read_text()
