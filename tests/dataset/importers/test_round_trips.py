from collections import Counter

import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

import chess

from cudatrainer.dataset.importers import binpack
from cudatrainer.dataset.importers.catalogue import FORMATS
from tests.dataset.importers import writers
from tests.dataset.importers.converting import convert
from tests.dataset.importers.games import Ply, broken_rule, expected_row, plies_of, random_games
from tests.dataset.importers.writers import WRITERS
from tests.support import command

WITH_MOVES = {"binpack", "bin", "plain", "viri", "pgn"}
CASES = [(name, False) for name in FORMATS] + [(name, True) for name in ("marlin", "viri", "caissa-text", "pgn")]


def games_for(chess960):
    return random_games(29, 32, chess960)


@pytest.mark.parametrize("chess960", [False, True])
def test_the_games_hold_every_kind_of_move(chess960):
    plies = plies_of(games_for(chess960))
    assert {ply.board.turn for ply in plies if ply.board.is_kingside_castling(ply.move)} == {True, False}
    assert {ply.board.turn for ply in plies if ply.board.is_queenside_castling(ply.move)} == {True, False}
    assert {ply.move.promotion for ply in plies} == {None, 2, 3, 4, 5}
    assert any(ply.board.is_en_passant(ply.move) for ply in plies)
    assert chess960 or any(p.board.has_pseudo_legal_en_passant() != p.board.has_legal_en_passant() for p in plies)


@pytest.mark.parametrize(("name", "chess960"), CASES)
def test_random_games_come_back_and_are_filtered_as_python_chess_says(tmp_path, name, chess960):
    content, plies = WRITERS[name](games_for(chess960)), plies_of(games_for(chess960))
    rows = [expected_row(ply, has_state=name != "bullet") for ply in plies]
    whole = convert(tmp_path, content, "--keepAll")
    assert whole.report[f"files of {FORMATS[name].title}"] == "1"
    assert (whole.rows, whole.warnings) == (rows, [])

    rules = [broken_rule(ply, name in WITH_MOVES) for ply in plies]
    filtered = convert(tmp_path, content)
    assert filtered.rows == [row for row, rule in zip(rows, rules, strict=True) if not rule]
    dropped = {key.removeprefix("dropped, "): int(n) for key, n in filtered.report.items() if "dropped" in key}
    assert +Counter(dropped) == Counter(filter(None, rules))


def test_a_chain_may_start_anywhere_in_a_game(tmp_path):
    plies = [game[k : k + 1 + k % 3] for game in games_for(False)[:8] for k in range(len(game))]
    assert convert(tmp_path, writers.binpack(plies), "--keepAll").rows == list(map(expected_row, plies_of(plies)))


def test_a_chunk_that_outgrows_the_buffer_is_read_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(binpack, "BUFFER_ENTRIES", binpack.LONGEST_CHAIN + 100)
    games = games_for(False)[:8]
    payload = b"".join(map(writers.chain, games))
    converted = convert(tmp_path, writers.chunk(payload + bytes(34)) + writers.chunk(payload), "--keepAll")
    assert converted.rows == list(map(expected_row, plies_of(games)))
    assert converted.report["bad chunks skipped"] == "1"


@pytest.mark.parametrize("name", ["viri", "marlin", "caissa-text", "plain"])
def test_files_longer_than_a_block_lose_nothing_at_the_seams(tmp_path, name):
    content = WRITERS[name](games_for(False))
    convert(tmp_path, content)
    once, repeats = (tmp_path / "out.dat").read_bytes(), 600_000 // len(content) + 1
    (tmp_path / "long").write_bytes(content * repeats)
    assert command("convertData", "--out", tmp_path / "out.dat", "--noShuffle", tmp_path / "long").err == ""
    assert (tmp_path / "out.dat").read_bytes() == once * repeats


def opening(scores, points):
    board, game = chess.Board(), []
    for text, score in zip(["e4", "e5", "Nf3", "Nc6", "Bc4", "Bc5"], scores, strict=False):
        game.append(Ply(board.copy(), board.parse_san(text), score, points))
        board.push_san(text)
    return game


@pytest.mark.parametrize("name", ["binpack", "bin", "plain"])
def test_stockfish_placeholders_are_dropped_and_real_zeros_stay(tmp_path, name):
    games = [opening([101, -32002, 0, 0, 100, 0], 1), opening([500, 0], 0.5), opening([7, 8, 900], 1), opening([0], 1)]
    converted = convert(tmp_path, WRITERS[name](games))
    assert [abs(int(row.split("\t")[1])) for row in converted.rows] == [101, 100, 0, 500, 0, 7, 8, 900, 0]
    assert converted.report["dropped, placeholder score"] == "3"
    assert len(convert(tmp_path, WRITERS[name](games), "--keepAll").rows) == 12


@pytest.mark.parametrize(("name", "moves"), [("viri", ["13", "13", "14"]), ("marlin", ["13", "1", "1"])])
def test_a_move_number_of_zero_is_replaced(tmp_path, name, moves):
    game = opening([1, 2, 3], 1)
    for ply in game:
        ply.board.fullmove_number = int(ply is not game[0])
    assert [row.split()[5] for row in convert(tmp_path, WRITERS[name]([game])).rows] == moves


def test_a_viriformat_game_may_have_no_moves(tmp_path):
    game = opening([1, 2], 1)
    converted = convert(tmp_path, writers.marlin(game[0]) + bytes(4) + writers.viri(game))
    assert (converted.rows, converted.warnings) == (list(map(expected_row, game)), [])


def test_records_keep_an_unknown_result_and_turn_their_tablebase_result(tmp_path):
    white, black = (writers.caissa(ply)[:30] + bytes([255, 1]) for ply in opening([5, 6], 1))
    assert [row.split("\t")[1:] for row in convert(tmp_path, white + black).rows] == [
        ["5", "255", "1"],
        ["-6", "255", "2"],
    ]
