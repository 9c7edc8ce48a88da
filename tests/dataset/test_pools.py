"""The sampler on data that is in the order of its games, and in other trainers' formats."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.board.records import as_fields
from cudatrainer.dataset import pools, ranges
from cudatrainer.dataset.damage import DamageReport
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filter_presets import Filtering
from cudatrainer.dataset.mix import Mix
from cudatrainer.dataset.sampler import Sampler
from cudatrainer.errors import TrainerError
from cudatrainer.settings import TRAINING_FORMATS, Settings
from tests.dataset.importers.games import plies_of, random_games, with_steady_scores
from tests.dataset.importers.writers import WRITERS
from tests.dataset.positions import records_of
from tests.support import succeed

GAMES = list(map(with_steady_scores, random_games(3, 40)))
PLIES = len(plies_of(GAMES))
KEEP_ALL = Filtering.of(Settings(filters="none"))


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    """So that a few thousand positions have many ranges, pools and windows."""
    monkeypatch.setattr(ranges, "RANGE_BYTES", 480)
    for name, size in {"POOL": 1024, "WINDOW": 128, "PIECE": 256}.items():
        monkeypatch.setattr(pools, f"{name}_POSITIONS", size)
    monkeypatch.setattr(pools, "SMALLEST_WINDOW", 1)


def saved(path, content):
    Path(path).write_bytes(content)
    return path


def sampler_of(*paths, key=1, weights=(), scale=1.0, damage=None, **options):
    data = DataSet(paths)
    mix = Mix(data, KEEP_ALL, dict.fromkeys(data.members, scale), weights)
    return Sampler(mix, KEEP_ALL.rules, key, damage or DamageReport(), **options)


def take(sampler, count):
    return np.concatenate(sampler.take(count)).view("V32").ravel().tolist()


def converted(path, *flags):
    succeed("convertData", "--out", path.with_name("out.dat"), "--keepAll", "--noShuffle", *flags, path)
    return np.fromfile(path.with_name("out.dat"), "V32").tolist()


@pytest.mark.parametrize("name", TRAINING_FORMATS)
def test_each_pass_gives_the_records_of_a_conversion_once(tmp_path, name):
    path = saved(tmp_path / "games.bin", WRITERS[name](GAMES))
    with sampler_of(path, scale=0.5) as sampler:
        first, second = take(sampler, PLIES), take(sampler, PLIES)
    assert sorted(first) == sorted(second) == sorted(converted(path, "--scoreScale", 0.5))
    assert first != second


@pytest.mark.parametrize("name", ["binpack", "viri"])
def test_every_place_can_be_a_seam(tmp_path, monkeypatch, name):
    games = [game[:5] for game in GAMES[:9]]
    data = DataSet([saved(tmp_path / "games.bin", WRITERS[name](games))])
    for size in [1, 2, 3, 5, 36, 56, data.sizes[0] - 1]:
        monkeypatch.setattr(ranges, "RANGE_BYTES", size)
        damage, parts = [], ranges.Ranges(data.members)
        scores = [score for k in range(len(parts)) for each in parts[k].entries(damage) for score in each["score"]]
        assert (scores, damage) == ([ply.score for ply in plies_of(games)], [])


def test_the_stream_depends_on_the_key_and_the_cursor_alone(tmp_path):
    paths = [saved(tmp_path / f"{name}.bin", WRITERS[name](GAMES)) for name in ("binpack", "viri", "bullet", "caissa")]
    with sampler_of(*paths) as sampler:
        whole = take(sampler, 5 * PLIES)
    with sampler_of(*paths, threads=3) as sampler:
        start, cursor = take(sampler, PLIES + 7), sampler.cursor
    with sampler_of(*paths, threads=2, cursor=cursor) as sampler:
        assert start + take(sampler, 4 * PLIES - 7) == whole
    with sampler_of(*paths, key=2) as sampler:
        assert take(sampler, 100) != whole[:100]


def test_a_batch_has_no_more_positions_of_one_game_than_after_a_shuffle(tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "POOL_POSITIONS", 1 << 15)
    monkeypatch.setattr(ranges, "RANGE_BYTES", 1 << 14)
    games, plies, batch = 500, 64, 64
    records_of(count=games * plies, fullmove=np.arange(games).repeat(plies)).tofile(tmp_path / "a.dat")
    with sampler_of(tmp_path / "a.dat", scale=0.5) as sampler:
        batches = as_fields(np.concatenate(sampler.take(games * plies)))["fullmove"].reshape(-1, batch)
    shuffled = np.random.default_rng(0).permutation(batches.ravel()).reshape(-1, batch)
    assert sum(len(set(each)) for each in batches) >= sum(len(set(each)) for each in shuffled)


@pytest.mark.parametrize("weights", [(1, 1, 2), (8, 1, 1), (1, 20, 4)])
def test_weights_are_shares_of_the_stream_whatever_the_sizes(tmp_path, weights):
    for number, count in enumerate([30, 700, 9000]):
        records_of(count=count, score=number).tofile(tmp_path / f"{number}.dat")
    with sampler_of(*sorted(tmp_path.iterdir()), weights=weights) as sampler:
        counts = np.bincount(as_fields(np.concatenate(sampler.take(20_000)))["score"])
    np.testing.assert_allclose(counts / counts.sum(), np.divide(weights, sum(weights)), atol=0.005)


def test_a_weighted_path_that_gives_nothing_is_named(tmp_path):
    records_of(count=100).tofile(tmp_path / "good.dat")
    records_of(count=100, score=32002).tofile(tmp_path / "unscored.dat")
    with (
        sampler_of(*sorted(tmp_path.iterdir()), weights=(1, 1)) as sampler,
        pytest.raises(TrainerError, match=r"unscored\.dat: it has a weight"),
    ):
        sampler.take(1000)


@pytest.mark.parametrize("name", ["binpack", "viri", "marlin"])
def test_damage_costs_what_it_costs_a_conversion_and_is_told_once(tmp_path, warnings, name):
    content = bytearray(WRITERS[name](GAMES))
    content[len(content) // 2 : len(content) // 2 + 40] = b"\xff" * 40
    path, damage = saved(tmp_path / "games.bin", content), DamageReport()
    left = converted(path)
    warnings.clear()
    with sampler_of(path, damage=damage) as sampler:
        assert Counter(take(sampler, 2 * len(left))) == Counter(left * 2)
    assert 0.8 * PLIES < len(left) < PLIES
    assert len(warnings) == 1 and "games.bin: skipping invalid" in warnings[0]
    assert 1 <= damage.by_file.total() <= 2


@pytest.mark.parametrize("name", ["binpack", "viri"])
def test_a_file_that_is_still_being_written_gives_its_whole_games(tmp_path, warnings, name):
    path = saved(tmp_path / "games.bin", WRITERS[name](GAMES)[:-9])
    with sampler_of(path) as sampler:
        assert sorted(take(sampler, len(left := converted(path)))) == sorted(left)
    assert any("cut short" in line for line in warnings)


@pytest.mark.parametrize("weights", [(1000, 1), (1e6, 1), (1e9, 1e-9)])
def test_a_tiny_weight_takes_no_memory(tmp_path, monkeypatch, weights):
    monkeypatch.setattr(pools, "LARGEST_WINDOW", 8 * 128)
    paths = [saved(tmp_path / f"{k}.bin", WRITERS["marlin"](games)) for k, games in enumerate((GAMES[:1], GAMES))]
    with sampler_of(*paths, weights=weights) as sampler:
        assert 128 <= len(sampler._next_window()) <= 8 * 128 + 8


def test_caissas_records_are_mixed_too_if_they_are_in_game_order(tmp_path):
    def windows_of(path):
        with Sampler(Mix(DataSet([path]), KEEP_ALL), KEEP_ALL.rules, 1, DamageReport()) as sampler:
            return type(sampler._windows).__name__

    in_order = saved(tmp_path / "games.dat", WRITERS["caissa"](GAMES))
    succeed("shuffleData", "--out", shuffled := tmp_path / "shuffled.dat", in_order)
    assert [windows_of(in_order), windows_of(shuffled)] == ["PoolWindows", "BlockWindows"]
