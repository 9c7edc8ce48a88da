import pytest

from tests.analysis.folders import caissa_run, rewrite, set_cell
from tests.support import assert_refused, assert_warned, command, read_table


def check(*arguments):
    return command("compareRuns", *arguments, "--check")


def test_equal_runs_agree_although_their_timings_do_not(runs):
    timings = [[row["train_ms"] for row in read_table(runs / n / f"{n}-progress.tsv")] for n in ("base", "twin")]
    outcome = check(runs / "base", runs / "twin")
    assert timings[0] != timings[1]
    assert (outcome.status, outcome.err) == (0, "")
    assert "10 of progress, 12 of weights, 60 of test-positions" in outcome.out


def test_a_resumed_run_agrees_with_an_unbroken_one(runs):
    outcome = check(runs / "base", runs / "resumed")
    assert (outcome.status, outcome.err) == (0, "")
    assert "8 of progress, 12 of weights" in outcome.out


def test_different_runs_name_the_first_difference(runs):
    assert_refused(check(runs / "base", runs / "fast"), "at 3072 positions", "learning_rate", "0.001 in base")
    assert_refused(check(runs / "base", runs / "twin", runs / "reseeded"), "3072", "train_rmse", "reseeded")


def test_the_earliest_difference_of_all_tables_is_named(runs, copy):
    set_cell(copy / "base-progress.tsv", -1, "val_rmse", "0.9")
    assert_refused(check(runs / "base", copy), "12288", "val_rmse")
    set_cell(copy / "base-weights.tsv", 6, "w_max", "5")
    assert_refused(check(runs / "base", copy), "8192", "w_max", "L1")
    set_cell(copy / "base-test-positions.tsv", 5, "eval", "777")
    assert_refused(check(runs / "base", copy), "4096", "eval", "k7/ppp5", "777 in copy")


def test_tolerance(runs, copy):
    value = float(read_table(copy / "base-progress.tsv")[0]["val_rmse"])
    set_cell(copy / "base-progress.tsv", 1, "val_rmse", str(value + 1e-5))
    assert check(runs / "base", copy, "--tolerance", "2e-5").status == 0
    assert_refused(check(runs / "base", copy, "--tolerance", "5e-6"), "val_rmse")
    set_cell(copy / "base-progress.tsv", 1, "learning_rate", "0.0015")
    assert_refused(check(runs / "base", copy, "--tolerance", "0.01"), "learning_rate")


@pytest.mark.parametrize("text", ["nan", "inf", ""])
def test_no_tolerance_covers_a_missing_number(runs, copy, text):
    set_cell(copy / "base-progress.tsv", 2, "train_rmse", text)
    assert_refused(check(runs / "base", copy, "--tolerance", "1000"), "4096", "train_rmse")


def test_test_positions_join_on_the_fen(runs, copy):
    def list_one_twice(rows):
        body = [rows[1], *rows[:0:-1]]
        return [rows[0], *([row[0], str(index), *row[2:]] for index, row in enumerate(body))]

    rewrite(copy / "base-test-positions.tsv", list_one_twice)
    assert "60 of test-positions" in check(runs / "base", copy).out


def test_the_last_of_repeated_rows_wins(runs, copy):
    table = copy / "base-progress.tsv"
    rewrite(table, lambda rows: [*rows, rows[3]])
    set_cell(table, 3, "train_rmse", "0.9")
    assert check(runs / "base", copy).status == 0
    set_cell(table, -1, "train_rmse", "0.8")
    assert_refused(check(runs / "base", copy), "5120", "0.8 in copy")


def test_what_one_run_lacks_is_reported(runs, copy):
    rewrite(copy / "base-progress.tsv", lambda rows: [[*row[:4], *row[5:]] for row in rows])
    rewrite(copy / "base-test-positions.tsv", lambda rows: rows[:-1])
    (copy / "base-weights.tsv").unlink()
    outcome = check(runs / "base", copy)
    assert outcome.status == 0
    for facts in (["lambda"], ["weights", "base", "copy"], ["1 row", "fen"]):
        assert_warned(outcome, *facts)


def test_no_common_rows_fail(tmp_path):
    early, late = caissa_run(tmp_path / "early", range(2, 9)), caissa_run(tmp_path / "late", range(9, 20))
    assert_refused(check(early, late), "early", "late")
    assert_refused(check(early, caissa_run(tmp_path / "new", [])), "early", "new")


@pytest.mark.parametrize("table", ["progress", "weights", "test-positions"])
def test_a_table_may_end_anywhere_while_it_is_written(runs, copy, table):
    path = copy / f"base-{table}.tsv"
    whole = path.read_bytes()
    for size in [0, 5, 13, *range(len(whole) - 130, len(whole))]:
        path.write_bytes(whole[:size])
        outcome = check(runs / "base", copy)
        assert outcome.status == 0, (size, outcome.err)
