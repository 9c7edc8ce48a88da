"""The converters fill the validation folder from whole games."""

import io

import numpy as np
import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.board.records import RECORD, as_words
from cudatrainer.dataset.held_games import HeldGames
from tests.dataset.importers.games import random_games
from tests.dataset.importers.writers import WRITERS
from tests.support import SAMPLE, assert_refused, assert_warned, command, succeed, train

# A score tells its game. All begin with a full board, since bulletformat has no move numbers to part them by.
GAMES = [[ply._replace(score=k + 1) for ply in game] for k, game in enumerate(random_games(5, 80)[::2])]


def games_in(path):
    return set(abs(np.fromfile(path, RECORD)["score"]).tolist())


@pytest.mark.parametrize("name", ["viri", "bullet", "bullet-text"])
def test_no_game_is_on_both_sides_and_the_trainer_finds_the_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    held = []
    for count in (30, 40):
        (tmp_path / "games").write_bytes(WRITERS[name](GAMES[:count]))
        out = succeed("convertData", "--out", "data/a.dat", "--holdOut", 0.25, "--format", name, "games")
        trained, validated = games_in("data/a.dat"), games_in("data/validation/a.dat")
        assert not trained & validated and len(trained | validated) == count and 3 <= len(validated) <= count / 2
        assert f"positions held out: {(tmp_path / 'data/validation/a.dat').stat().st_size // 32}\n" in out
        held.append(validated)
    assert held[0] == {game for game in held[1] if game <= 30}
    assert "from data/validation" in train("run", data="data", iterations=0).out


def test_a_later_conversion_cannot_bring_the_held_games_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, games in (("games", GAMES[:30]), ("others", GAMES[30:])):
        (tmp_path / name).write_bytes(WRITERS["viri"](games))
    succeed("convertData", "--out", "a.dat", "--holdOut", 0.25, "games")
    before = games_in("a.dat")
    assert_refused(command("convertData", "--out", "a.dat", "games"), "validation/a.dat", "--holdOut")
    assert games_in("a.dat") == before
    succeed("convertData", "--out", "a.dat", "others")


def test_a_game_that_spans_blocks_stays_whole(tmp_path):
    (tmp_path / "games.dat").write_bytes(WRITERS["caissa"](GAMES))
    records = as_words(np.fromfile(tmp_path / "games.dat", np.uint8))
    whole, cut = (
        np.concatenate(list(HeldGames(0.25, io.BytesIO()).rest_of(np.array_split(records, blocks), "games")))
        for blocks in (1, 200)
    )
    assert len(whole) < len(records) and np.array_equal(whole, cut)


def test_shuffled_records_have_no_games_to_hold_out(tmp_path):
    outcome = command("convertData", "--out", tmp_path / "a.dat", "--holdOut", 0.03, SAMPLE)
    assert_refused(outcome, "shuffled")
    assert_warned(outcome, SAMPLE / "validation", "passing over")
    assert not list(tmp_path.iterdir())
