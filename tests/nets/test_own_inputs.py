"""Inputs that a user's function lists, without a change to the package."""

import json
import re
import shutil
import textwrap

import pytest

from cudatrainer import load_net
from cudatrainer.diagnostics import reference_inputs
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples
from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import read_any
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.model import pack
from cudatrainer.nets.own_inputs import input_set
from cudatrainer.nets.presets import architecture_spelled, spelling
from cudatrainer.runs.tables import TEST_FENS
from tests.formats.compiled_header import built, outputs_of
from tests.kernels.listing import lists_on
from tests.kernels.test_drawn import failed_checks
from tests.own_architectures import edited
from tests.support import (
    ROOT,
    assert_refused,
    assert_same_state,
    command,
    eval_net,
    sample_examples,
    succeed,
    train,
    train_arguments,
)

pytestmark = pytest.mark.long

EXAMPLE = ROOT / "data" / "inputs" / "passed-pawns.yaml"
WEIGHTS = {"type": "int8", "scale": 255, "clip": 0.4, "init": 0.01}
# It has all that a function may have, and lists some rows twice.
EVERYTHING = '''
from cudatrainer.bitboards import KING, PAWN, lowest_square, popcount, squares as each

DISTANCES = [[max(abs(a // 8 - b // 8), abs(a % 8 - b % 8)) for b in range(64)] for a in range(64)]
LAST_RANK, STEPS = 0xFF << 56, (1, 8)

def distance(king: int, square: int) -> int:
    """A helper."""
    return DISTANCES[king][square]

def near(pieces, king, first):
    for square in each(pieces):
        if distance(king, square) > 2:
            continue
        yield first + distance(king, square)

def mine(own, enemy):
    for kind in range(PAWN, KING):
        yield from near(enemy[kind], lowest_square(own[KING]), 3 * kind)
    rest = enemy[-1] | enemy[3] | enemy[2]
    for step in STEPS:
        rest >>= step
        yield 15 + popcount(rest) % 4
    if not (enemy[KING] & LAST_RANK or enemy[KING] & 0x8000000000000000):
        return
    for shift in [55, 70]:
        yield 19 + (enemy[KING] >> shift > 16)
'''


def written(folder, source=EVERYTHING, preset="caissa-15", **own):
    """An architecture file with the table `mine`."""
    (folder / "mine.py").write_text(textwrap.dedent(source))
    table = {"file": "mine.py", "function": "mine", "rows": 21, "maxActive": 28, "weights": WEIGHTS} | own
    tensors = ["FT weights", "mine weights", "FT biases"]
    (path := folder / "mine.yaml").write_text(edited(preset, width=32, inputs={"mine": table}, file__tensors=tensors))
    return path


def loaded(path):
    return architecture_spelled(spelling(path))


@pytest.fixture
def forget(monkeypatch):
    """Makes this process as one that has been given no architecture file."""
    return lambda: monkeypatch.setattr(input_set, "_loaded", {})


def test_a_device_lists_what_python_yields_and_trains_on_it(tmp_path, device):
    architecture = loaded(written(tmp_path))
    examples, (table,), rows = random_examples(architecture, 100), architecture.listed, architecture.topology.ft.rows
    expected = [[sorted(reference_inputs.listed_rows(table, f[f < rows])) for f in pair] for pair in examples.features]
    assert lists_on(device, architecture, examples) == expected
    assert {row for pair in expected for rows in pair for row in rows} >= {2, 5, 14, 16, 19, 20}
    assert failed_checks(device, architecture, 100) == []


@pytest.mark.parametrize(
    ("own", "facts"),
    [({"rows": 20}, "yields the row 20, which is outside 0 to 19"), ({"maxActive": 3}, r"rows, and maxActive is 3")],
)
def test_a_device_shows_the_position_of_a_fault(tmp_path, device_name, device, own, facts):
    if device_name == "cuda" and "rows" in own:
        pytest.skip("one of the two is enough for the emulator")
    architecture = loaded(written(tmp_path, **own))
    harness = Harness(device, lively_model(architecture), [sample_examples(64, architecture=architecture)])
    harness.train(1)
    with pytest.raises(TrainerError, match=facts) as caught:
        harness.network.check_lists()
    write_net(tmp_path / "net", pack(lively_model(architecture)))
    fen = re.search('"(.*)"', str(caught.value))[1]
    assert_refused(command("evalNet", "--net", tmp_path / "net", "--arch", tmp_path / "mine.yaml", fen), caught.value)


def test_a_fault_in_training_ends_the_run_with_its_last_whole_iteration(tmp_path):
    source = """
    from cudatrainer.bitboards import popcount
    def mine(own, enemy):
        yield 99 if popcount(own[4]) == 2 and popcount(own[0]) == 3 and popcount(own[3]) == 1 else 0
    """
    flags = {"arch": written(tmp_path, source), "validationPositions": 1, "positionsPerIteration": 256}
    assert_refused(command(*train_arguments(tmp_path / "run", iterations=900, **flags)), "row 99", "in the position")
    whole = read_any(tmp_path / "run/run.ckpt").positions // 256
    train(tmp_path / "before", iterations=whole, **flags)
    assert_same_state(tmp_path / "run/run.ckpt", tmp_path / "before/before.ckpt")


def test_the_example_lists_the_passed_pawns(tmp_path):
    chess = pytest.importorskip("chess")
    write_net(tmp_path / "net.bin", pack(lively_model(loaded(EXAMPLE))))
    rows = eval_net(tmp_path / "net.bin", "--arch", EXAMPLE, "--rows")
    for row in rows:
        board, expected = chess.Board(row["fen"]), []
        for colour in chess.COLORS:
            blockers, forward = board.pieces(chess.PAWN, not colour), 1 if colour else -1
            for at in board.pieces(chess.PAWN, colour):
                if not any(abs(b % 8 - at % 8) < 2 and forward * (b // 8 - at // 8) > 0 for b in blockers):
                    expected.append(64 * (colour != board.turn) + (at if board.turn else at ^ 56))
        assert row["us passed"] == ",".join(map(str, sorted(expected)))
    assert sum(bool(row["us passed"]) for row in rows) > 50

    if not shutil.which("g++"):
        pytest.skip("the C header needs g++")
    succeed("exportInference", tmp_path / "nnue.h", "--arch", EXAMPLE)
    program = built(tmp_path, "-include", ROOT / "tests" / "nets" / "inputs" / "passed_pawns.c")
    lines = outputs_of(program, tmp_path / "net.bin", (row["fen"] for row in rows))
    assert [line[:2] for line in lines] == [[row["raw"], row["eval"]] for row in rows]


def test_a_run_goes_on_only_with_the_same_function_and_its_files_run_no_code(tmp_path, forget):
    marker = tmp_path / "has run"
    arch, run = written(tmp_path, f"open({str(marker)!r}, 'w').close()\n{EVERYTHING}"), tmp_path / "run"
    train(tmp_path / "old", iterations=1)
    for name, iterations in ((run, 1), (tmp_path / "whole", 2)):
        assert "same evals" in train(name, arch=arch, net=tmp_path / "old/old.pnn", iterations=iterations).out
    resume = "trainCudaNetwork", "--name", run, "--resume", "auto", "--iterations", 1
    marker.unlink(), forget()

    assert "mine weights" in load_net(run / "run.pnn").tensors()
    assert "mine" in succeed("inspectCheckpoint", run / "run.ckpt")
    succeed("exportInference", tmp_path / "nnue.h", "--net", run / "run.pnn")
    succeed("convertCheckpoint", run / "run.ckpt", tmp_path / "run.circle", "--to", "circle")
    assert_same_state(run / "run.ckpt", tmp_path / "run.circle")
    printed = succeed("printArch", run / "run.ckpt")
    assert "hash:" in printed and "mine.py" not in printed
    for arguments in (resume, ("evalNet", "--net", run / "run.ckpt", TEST_FENS[0])):
        assert_refused(command(*arguments), "need the Python function mine", "--arch")
    with pytest.raises(TrainerError, match="code is run only for"):
        definition = json.loads(
            loaded_text := json.dumps({"width": 32} | json.loads(loaded(written(tmp_path)).definition))
        )
        definition["inputs"]["mine"]["file"] = str(tmp_path / "mine.py")
        architecture_spelled(json.dumps(definition))
    assert not marker.exists() and "mine.py" not in loaded_text

    for old, new in (("> 2:", "> 1:"), ("(1, 8)", "(1, 9)"), ("DISTANCES[king][square]", "DISTANCES[square][king]")):
        written(tmp_path, EVERYTHING.replace(old, new))
        assert_refused(command(*resume, "--arch", arch), "inputs.mine.function (its code)")
    (moved := tmp_path / "moved").mkdir()
    succeed(*resume, "--arch", written(moved, EVERYTHING.replace("A helper.", "") + "\nUNUSED = 1  # a comment\n"))
    assert_same_state(run / "run.ckpt", tmp_path / "whole/whole.ckpt")


@pytest.mark.parametrize(
    ("source", "facts"),
    [
        ("def mine(own, enemy)", "mine.py, line 1: SyntaxError"),
        ("import sys\nsys.exit(3)", "mine.py, line 2: SystemExit"),
        ("def other(own, enemy): yield 0", "has no plain `def mine`"),
        ("def mine(own): yield 0", r"must take \(own, enemy\)"),
        ("def mine(own, enemy): return 0", "and yield its rows"),
        ("def mine(own, enemy):\n yield own[0].bit_count()", r"line 2: `own\[0\].bit_count` cannot be compiled"),
        ("def mine(own, enemy):\n yield 0.5", "line 2: `0.5` cannot"),
        ("NAMES = ['a']\ndef mine(own, enemy):\n yield NAMES[0]", "line 3: `NAMES` cannot"),
        ("def mine(own, enemy):\n yield sum(own)", "`sum` cannot"),
        ("def mine(own, enemy):\n yield from range(2)", "only before a generator of this file"),
        ("def mine(own, enemy):\n own[0] = 1\n yield 0", "only a variable"),
        ("T = [[1]]\ndef mine(own, enemy):\n yield len(T[0])", "all its 2 indices"),
    ],
)
def test_a_function_that_cannot_be_compiled_is_refused_with_its_line(tmp_path, source, facts):
    with pytest.raises(TrainerError, match=f"mine.yaml, line .*: inputs.mine.file: .*{facts}"):
        loaded(written(tmp_path, source))


@pytest.mark.parametrize(
    ("source", "facts"),
    [
        ("def mine(own, enemy):\n x = 1\n yield x[0]", ["mine.py, line 3: it cannot be compiled"]),
        ("def mine(own, enemy):\n yield int(enemy[3] > 0)", ["yields [1] in Python but [0] when compiled", "h8"]),
        ("def mine(own, enemy):\n yield int(own[own[0] % 2 + 6] < 0)", ["line 2: IndexError", "in the position"]),
    ],
)
def test_a_function_that_would_compile_to_something_else_is_refused(tmp_path, source, facts):
    arch = written(tmp_path, source)
    write_net(tmp_path / "net", pack(lively_model(loaded(arch))))
    assert_refused(command("evalNet", "--net", tmp_path / "net", "--arch", arch, TEST_FENS[0]), *facts)


@pytest.mark.parametrize(
    ("old", "new", "facts"),
    [
        ("  mine:", "  l1:", "inputs.l1: a table needs a name"),
        ("  mine:", "  a*/b:", "a table needs a name"),
        ("function: mine", "function: mine();", "the name of a function"),
        ("maxActive: 28", "maxActive: 257", "from 1 to 256"),
        ("mine.py", "lost.py", "lost.py"),
        ("function: mine", "function: mine\n    hash: '0000000000000000'", "mine has changed"),
        ("clip: 0.4", "clip: 0.6", "inputs.mine.weights.clip"),
    ],
)
def test_a_key_that_cannot_work_is_refused(tmp_path, old, new, facts):
    arch = written(tmp_path)
    arch.write_text(arch.read_text().replace(old, new))
    with pytest.raises(TrainerError, match=facts):
        loaded(arch)
