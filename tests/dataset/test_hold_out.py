"""What is held out of a data set that has no validation data of its own."""

import numpy as np
import pytest

from cudatrainer.board.fen import parse_fens
from cudatrainer.dataset import hold_out
from cudatrainer.dataset.damage import DamageReport
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filter_presets import Filtering
from cudatrainer.dataset.hold_out import HoldOut, Rule, share_of
from cudatrainer.dataset.keys import record_keys
from cudatrainer.dataset.mix import Mix
from cudatrainer.dataset.sampler import Sampler
from cudatrainer.dataset.splitting import Side, fit_hold_out
from cudatrainer.settings import Settings
from tests.support import SAMPLE, sample_records

KEEP_ALL = Filtering.of(Settings(filters="none"))


def keys_of(*boards, by_pawns=True):
    return record_keys(parse_fens(f"{board} w - - 0 1" for board in boards), by_pawns).tolist()


def one_pass(data, rule, is_held_out):
    mix = Mix(data, KEEP_ALL, side=Side(rule, is_held_out))
    with Sampler(mix, KEEP_ALL.rules, 1, DamageReport()) as sampler:
        return np.concatenate(sampler.take_once(10**7))


def as_set(records):
    return set(map(bytes, records))


@pytest.mark.parametrize(("positions", "share"), [(10**4, 0.03), (10**7, 0.03), (3 * 10**7, 0.01), (10**11, 0.004)])
def test_the_share_falls_with_the_size(positions, share):
    assert share_of(positions) == pytest.approx(share)


@pytest.mark.parametrize("by_pawns", [True, False])
def test_a_key_is_alike_under_flips(by_pawns):
    flips = "6k1/5pp1/8/8/3P4/8/1R6/2K5", "1k6/1pp5/8/8/4P3/8/6R1/5K2", "2k5/1r6/8/3p4/8/8/5PP1/6K1"
    first, *same, other = keys_of(*flips, "6k1/5pp1/8/3P4/8/8/1R6/2K5", by_pawns=by_pawns)
    assert same == [first, first] and other != first


def test_the_pieces_count_only_beside_fewer_than_three_pawns():
    assert len(set(keys_of("6k1/5pp1/8/8/3P4/8/1R6/2K5", "k7/5pp1/8/q7/3P4/8/8/7K"))) == 1
    rook, moved, bishop = keys_of("6k1/5p2/8/8/3P4/8/1R6/2K5", "k7/5p2/8/8/3P4/8/7R/7K", "6k1/5p2/8/8/3P4/8/1B6/2K5")
    assert rook == moved != bishop


def test_a_single_position_without_pawns_has_the_key_of_its_transposition():
    position, transposed, other = keys_of(
        "8/8/8/8/8/1k6/8/K4R2", "8/8/R7/8/8/8/2k5/K7", "8/8/8/8/8/1k6/8/K5R1", by_pawns=False
    )
    assert position == transposed != other


def test_the_two_sides_share_no_key_and_lose_no_record():
    data = DataSet([SAMPLE])
    rule = fit_hold_out(data)
    trained, held = one_pass(data, rule, False), one_pass(data, rule, True)
    assert rule.rule == Rule.PAWNS and len(held) / (len(held) + len(trained)) == pytest.approx(0.03, abs=0.001)
    assert not set(record_keys(trained, True)) & set(record_keys(held, True))
    assert len(held) + len(trained) == len(one_pass(data, HoldOut(), False))


def test_a_common_key_is_never_held_out(tmp_path):
    records = sample_records(40000)
    lowest = records[[record_keys(records, True).argmin()]]
    np.concatenate([records, lowest.repeat(400, 0)]).tofile(tmp_path / "a.dat")
    data = DataSet([tmp_path])
    rule = fit_hold_out(data)
    assert as_set(lowest) <= as_set(one_pass(data, rule, False)) - as_set(one_pass(data, rule, True))


@pytest.mark.parametrize("records", [sample_records(9999), sample_records(5).repeat(4000, 0)], ids=["few", "all alike"])
def test_some_data_has_nothing_to_spare(tmp_path, records):
    records.tofile(tmp_path / "a.dat")
    assert fit_hold_out(DataSet([tmp_path])) == HoldOut()


def test_a_large_set_holds_out_single_positions(monkeypatch):
    monkeypatch.setattr(hold_out, "MOST_KEYED_BY_PAWNS", 100_000)
    data = DataSet([SAMPLE])
    rule = fit_hold_out(data)
    trained, held = one_pass(data, rule, False), one_pass(data, rule, True)
    assert rule.rule == Rule.POSITIONS and not as_set(trained) & as_set(held)
    assert np.isin(record_keys(held, True), record_keys(trained, True)).mean() > 0.8


@pytest.mark.parametrize("name", ["viri", "binpack"])
def test_games_are_held_out_whole_also_once_the_file_has_grown(tmp_path, monkeypatch, name):
    monkeypatch.setattr(hold_out, "FEWEST_POSITIONS", 1000)
    pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")
    from tests.dataset.importers.games import random_games
    from tests.dataset.importers.writers import WRITERS

    # A score tells its game.
    games = [[ply._replace(score=k + 1) for ply in game] for k, game in enumerate(random_games(5, 110))]
    (path := tmp_path / f"games.{name}").write_bytes(WRITERS[name](games[:100]))
    rule, held_before = fit_hold_out(DataSet([path])), set()
    for count in (100, 110):
        path.write_bytes(WRITERS[name](games[:count]))
        sides = [one_pass(DataSet([path]), rule, is_held_out) for is_held_out in (False, True)]
        trained, held = (set(abs(records.view(np.int16)[:, 14]).tolist()) for records in sides)
        assert rule.by_games and not trained & held and len(trained | held) == count
        assert 0.025 < len(sides[1]) / len(sides[0]) < 0.06 and held_before <= held
        held_before = held
