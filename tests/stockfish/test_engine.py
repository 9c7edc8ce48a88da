"""Against Stockfish 15.1 and its real net."""

import hashlib

import pytest

from tests.stockfish.engine import PATH, answer, as_printed, needs_engine, printed_evals
from tests.support import GOLDEN, SAMPLE, command, eval_net, read_table, same_bytes, succeed, train

pytestmark = [needs_engine, pytest.mark.slow]

FULL_SIZE = {"accumulatorSize": None, "LR": None}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    answer(f"export_net {(path := tmp_path_factory.mktemp('real') / 'real.nnue')}")
    assert hashlib.sha256(path.read_bytes()).hexdigest().startswith("ad9b42354671")
    return path


def assert_the_engine_prints_our_evals(net):
    rows = eval_net(net)
    pairs = [(a, as_printed(row)) for a, row in zip(printed_evals(net, [r["fen"] for r in rows]), rows, strict=True)]
    compared = [pair for pair in pairs if pair[0] is not None]
    assert all(theirs == ours for theirs, ours in compared) and len(set(compared)) > 100


def test_the_real_net_has_its_integers_and_is_written_again_byte_for_byte(real, tmp_path):
    rows = read_table(GOLDEN / "stockfish" / "15.1-real.tsv")
    assert [int(row["raw"]) for row in eval_net(real)] == [int(row["psqt"]) + int(row["positional"]) for row in rows]
    outcome = command("convertCheckpoint", real, tmp_path / "again.nnue", "--to", "nnue")
    assert (outcome.status, outcome.err) == (0, "") and same_bytes(real, tmp_path / "again.nnue")
    assert_the_engine_prints_our_evals(real)


def test_the_real_net_survives_the_floats_of_a_run(real, tmp_path):
    train(tmp_path / "run", net=real, iterations=0, **FULL_SIZE)
    assert eval_net(tmp_path / "run" / "run.nnue") == eval_net(real)


@pytest.mark.parametrize("is_fine_tuned", [False, True])
def test_a_net_that_we_train_loads_and_gives_our_evals(real, tmp_path, is_fine_tuned):
    start = {"net": real} if is_fine_tuned else {"arch": "stockfish-15.1"}
    train(tmp_path / "run", iterations=3, accumulatorSize=None, warmupIterations=0, LR=3e-3, **start)
    assert_the_engine_prints_our_evals(net := tmp_path / "run" / "run.nnue")
    assert eval_net(net) != eval_net(real)


def test_a_permuted_net_gives_the_same_evals(real, tmp_path):
    succeed("permuteNet", SAMPLE, "--net", real, "--out", tmp_path / "p.nnue", "--maxPositions", 1000)
    fens = [row["fen"] for row in read_table(GOLDEN / "evals.tsv")]
    assert printed_evals(tmp_path / "p.nnue", fens) == printed_evals(real, fens)
    assert not same_bytes(real, tmp_path / "p.nnue")


def test_the_engine_plays_a_match_between_two_nets(real, tmp_path):
    pytest.importorskip("chess")
    train(tmp_path / "run", arch="stockfish-15.1", iterations=0, **FULL_SIZE)
    flags = "--engine", PATH, "--games", 4, "--nodes", 1000, "--pgn", tmp_path / "games.pgn"
    outcome = command("matchNets", real, tmp_path / "run" / "run.nnue", *flags)
    assert "Games 4: 4 won" in outcome.out and not outcome.err
