import itertools
import re
from dataclasses import replace

import numpy as np

from cudatrainer.analysis.diagnosis import Census
from cudatrainer.analysis.net_values import CHUNK
from cudatrainer.analysis.permutation import Activity, find_orders, greedy_order, improve_by_swaps
from cudatrainer.analysis.positions import draw_positions
from cudatrainer.dataset.files import DataSet
from cudatrainer.formats.net_files import identify, read_net, write_net
from cudatrainer.nets.containers.caissa import Caissa
from cudatrainer.nets.reshaping import take_neurons
from tests.formula_net import formula_net
from tests.support import GOLDEN, SAMPLE, assert_refused, command, read_table, sample_examples, sample_records


def activity_of(active):
    """From [pair][sample] booleans."""
    return Activity(np.packbits(active, axis=1).view(np.int64), active.shape[1])


def random_activity(pairs, samples):
    random = np.random.default_rng(3)
    causes = random.random((6, samples)) < 0.3
    return causes[random.integers(6, size=pairs)] & (random.random((pairs, samples)) < random.random((pairs, 1)))


def permute(net, *arguments):
    return command("permuteNet", "--net", net, "--threads", 1, *arguments)


def test_a_permuted_net_gives_every_golden_output(tmp_path):
    write_net(tmp_path / "net.pnn", formula_net())
    outcome = permute(tmp_path / "net.pnn", "--maxPositions", "10K", SAMPLE)
    assert outcome.status == 0, outcome.err
    header, *rows = (re.split(" {2,}", line) for line in outcome.out.splitlines())
    assert header == ["order", "live groups, 2,000 held out", "8,000 fitted"]
    assert [row[0] for row in rows] == ["original", "greedy", "swapped"]
    original, greedy, swapped = (float(row[1].rstrip("%")) for row in rows)
    assert swapped < greedy < original

    result = tmp_path / "net-permuted.pnn"
    golden = read_table(GOLDEN / "evals.tsv")
    lines = command("evalNet", "--net", result, *(row["fen"] for row in golden)).out.splitlines()
    assert [line.split("\t")[2] for line in lines[1:]] == [row["raw"] for row in golden]
    examples = sample_examples(2000)
    assert Census(read_net(result), examples).live_groups < Census(read_net(tmp_path / "net.pnn"), examples).live_groups


def test_the_share_is_what_the_permuted_net_has():
    net, examples = formula_net(64), sample_examples(CHUNK + 13)
    order = np.random.default_rng(0).permutation(32)
    live = Census(take_neurons(net, order), examples).live_groups
    assert Activity.of(net, examples).live_share(order) == live / (2 * (CHUNK + 13) * 8)


def test_greedy_takes_the_pair_that_wakes_the_fewest():
    active = random_activity(24, 64 * 600)  # more than one block of words
    expected = []
    for place in range(24):
        group = expected[place - place % 4 :]
        rest = [pair for pair in range(24) if pair not in expected]
        expected.append(min(rest, key=lambda pair: active[[*group, pair]].any(axis=0).sum()))
    assert greedy_order(activity_of(active)).tolist() == expected


def test_no_swap_improves_the_result():
    activity = activity_of(random_activity(72, 640))  # more than one lot of masks
    greedy = greedy_order(activity)
    order = improve_by_swaps(activity, greedy)
    best = activity.live_share(order)
    assert sorted(order) == list(range(72))
    assert best < activity.live_share(greedy)
    for places in map(list, itertools.combinations(range(72), 2)):
        other = order.copy()
        other[places] = order[places[::-1]]
        assert activity.live_share(other) >= best
    again = Activity(activity.bits[order], activity.samples)
    assert again.live_share(find_orders(again)["swapped"]) <= best


def test_positions_are_distinct_and_valid(tmp_path, warnings):
    records = np.tile(sample_records(50), (100, 1))
    records[7] = -1
    records.tofile(tmp_path / "repeats.dat")
    drawn = draw_positions(DataSet([tmp_path]), 1000)
    assert sorted(drawn.tolist()) == sorted(sample_records(50).tolist())
    assert len(warnings) == 1 and "record 7" in warnings[0]


def test_a_wrong_result_is_not_saved(tmp_path, monkeypatch):
    write_net(tmp_path / "net.pnn", formula_net(64))

    def without_l1(net, order):
        return replace(net, tensors=take_neurons(net, order).tensors | {"L1 weights": net["L1 weights"]})

    monkeypatch.setattr("cudatrainer.cli.permute_net.take_neurons", without_l1)
    assert_refused(permute(tmp_path / "net.pnn", "--maxPositions", 500, SAMPLE), "not saved")
    assert [path.name for path in tmp_path.iterdir()] == ["net.pnn"]


def test_format_14_stays_format_14(tmp_path):
    write_net(tmp_path / "old.pnn", formula_net(1024), Caissa(14))
    assert permute(tmp_path / "old.pnn", "--out", tmp_path / "new.pnn", GOLDEN / "records.dat").status == 0
    assert identify(tmp_path / "new.pnn").container.version == 14


def test_bad_requests(tmp_path):
    net, few = tmp_path / "net.pnn", tmp_path / "few.dat"
    write_net(net, formula_net(32))
    sample_records(3).tofile(few)
    (tmp_path / "link.pnn").symlink_to(net)
    for out in (net, tmp_path / "link.pnn", few):
        assert_refused(permute(net, "--out", out, tmp_path), out, "input")
    assert_refused(permute(net, few), "only 3 distinct")
    assert_refused(permute(net, "--maxPositions", 0, SAMPLE), "--maxPositions")
    assert_refused(permute(net), "DATA")
