import numpy as np
import pytest

chess = pytest.importorskip("chess")

from cudatrainer.diagnostics.harness import lively_model  # noqa: E402
from cudatrainer.experiments import relabel  # noqa: E402
from cudatrainer.formats.net_files import write_net  # noqa: E402
from cudatrainer.nets.model import pack  # noqa: E402
from cudatrainer.nets.presets import PRESETS  # noqa: E402
from tests.dataset.importers.games import Ply, plies_of, random_games, with_steady_scores  # noqa: E402
from tests.dataset.importers.writers import WRITERS  # noqa: E402
from tests.support import assert_refused, command, eval_net, succeed  # noqa: E402

# Draws, since a random net's evals may seem to be for the wrong side.
GAMES = [[ply._replace(points=0.5) for ply in with_steady_scores(game)] for game in random_games(29, 12)]


def net_of(folder, preset="caissa-15", name="net.pnn"):
    write_net(folder / name, pack(lively_model(PRESETS[preset].with_width(32))))
    return folder / name


def evals_of(net, games):
    """White's, by game."""
    (fens := net.with_name("fens.txt")).write_text("\n".join(ply.board.fen() for ply in plies_of(games)))
    rows = iter(eval_net(net, fens=fens))
    return [[int(next(rows)["eval"]) * (1 if ply.board.turn else -1) for ply in game] for game in games]


def relabelled(folder, net, games, *flags, format="viri"):
    """The report, and each position's score and result."""
    (folder / "input").write_bytes(WRITERS[format](games))
    out = succeed("relabelData", "--net", net, "--out", folder / "out.vf", "--overwrite", folder / "input", *flags)
    succeed("convertData", folder / "out.vf", "--out", folder / "out.txt", "--keepAll", "--noShuffle", "--overwrite")
    labels = np.array([line.split(" | ")[1:] for line in (folder / "out.txt").read_text().splitlines()], float)
    return dict(line.split(": ") for line in out.splitlines()), *labels.T


@pytest.mark.parametrize(("preset", "name"), [("caissa-15", "net.pnn"), ("stockfish-19", "net.nnue")])
def test_only_the_scores_change_and_they_are_the_nets(tmp_path, monkeypatch, device_name, preset, name):
    monkeypatch.setattr(relabel, "BLOCK", 200)
    games = [[ply._replace(score=-31990) if k == 3 else ply for k, ply in enumerate(game)] for game in GAMES]
    net, plies = net_of(tmp_path, preset, name), plies_of(games)
    _, scores, _ = relabelled(tmp_path, net, games, "--factor", 1, "--device", device_name, format="binpack")
    stays = np.array([ply.board.is_check() or ply.score == -31990 for ply in plies])
    assert 20 < stays.sum() < len(plies) / 4 and list(scores[stays]) == [
        p.score for p, s in zip(plies, stays, strict=True) if s
    ]
    assert np.abs(scores - np.concatenate(evals_of(net, games)))[~stays].max() <= 1  # evalNet rounds towards zero
    new = iter(scores.astype(int))
    expected = [[ply._replace(score=next(new)) for ply in game] for game in games]
    assert (tmp_path / "out.vf").read_bytes() == WRITERS["viri"](expected)


def test_the_factor_brings_the_evals_to_the_inputs_units_and_a_blend_lies_between(tmp_path):
    net = net_of(tmp_path)
    evals = evals_of(net, GAMES)
    games = [[p._replace(score=3 * e) for p, e in zip(*both, strict=True)] for both in zip(GAMES, evals, strict=True)]
    report = relabelled(tmp_path, net, games)[0]
    assert float(report["factor for the net's evals"]) == pytest.approx(3, rel=0.02)
    scores = relabelled(tmp_path, net, games, "--factor", 1, "--blend", 0.25)[1]
    is_quiet = [not ply.board.is_check() for ply in plies_of(games)]
    assert np.abs(scores - 2.5 * np.concatenate(evals))[is_quiet].max() <= 1


def test_a_net_that_knows_nothing_of_the_scores_is_refused_and_the_input_is_never_replaced(tmp_path):
    (games := tmp_path / "games.vf").write_bytes(WRITERS["viri"](GAMES))
    flags = "relabelData", "--net", net_of(tmp_path), games, "--out"
    assert_refused(command(*flags, tmp_path / "out.vf"), "hardly agree", "--factor")
    assert_refused(command(*flags, games, "--overwrite", "--factor", 1), "replace the input")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["games.vf", "net.pnn"]


def test_tablebases_correct_their_positions_and_the_game_before_them(tmp_path, monkeypatch):
    def game(fen, moves):
        board, plies = chess.Board(fen), []
        for move in map(chess.Move.from_uci, moves.split()):
            plies.append(Ply(board.copy(), move, 10, 0.5))
            board.push(move)
        return plies

    def rook_wins(_, board):
        assert board.board_fen() in ("4k3/8/8/8/8/8/8/r5K1", "4k3/8/8/8/8/8/6K1/r7", "4k3/8/8/8/8/8/r5K1/8")
        return -2 if board.turn else 2

    (tmp_path / "KRvK.rtbw").touch()
    monkeypatch.setattr("chess.syzygy.Tablebase.get_wdl", rook_wins)
    games = [game(chess.STARTING_FEN, "e2e4 e7e5"), game("r3k3/8/8/8/8/8/8/N5K1 b - - 0 50", "a8a1 g1g2 a1a2 g2g3")]
    report, _, results = relabelled(tmp_path, net_of(tmp_path), games, "--factor", 1, "--syzygy", tmp_path)
    assert list(results) == [0.5, 0.5, 0, 0, 0, 0] and report["results corrected"] == "4"
