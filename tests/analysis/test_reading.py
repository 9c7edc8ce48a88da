import math
import os
from unittest import mock

import pytest

from cudatrainer.analysis.cells import parse_number
from cudatrainer.analysis.history import read_histories
from cudatrainer.support.log import log
from tests.analysis.folders import ITERATION, caissa_run, rewrite, set_cell
from tests.support import assert_refused, command

AGREEMENT = "10 of progress, 12 of weights, 60 of test-positions"


def read(*folders):
    with mock.patch.object(log, "warning", pytest.fail):
        return read_histories(folders)


def text_of(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def grouped(cell, mark):
    return f"{int(cell):,}".replace(",", mark) if cell.isdigit() else cell


SAVED_AGAIN = {
    "windows": lambda rows: text_of(rows, end="\r\n").encode("utf-8-sig"),
    "unicode text": lambda rows: text_of(rows, end="\r\n").encode("utf-16"),
    "no last line end": lambda rows: text_of(rows).rstrip().encode(),
    "quoted with thousands": lambda rows: text_of([[f'"{grouped(c, ",")}"' for c in r] for r in rows], ",").encode(),
    "german": lambda rows: text_of([[grouped(c.replace(".", ","), ".") for c in r] for r in rows], ";").encode(),
    "sorted, with a title": lambda rows: text_of([["My positions"], [], rows[0], *rows[:0:-1], ["", ""]]).encode(),
    "reversed columns": lambda rows: text_of([row[::-1] for row in rows]).encode(),
    "notes": lambda rows: text_of([[*map(str.title, rows[0]), "Note"], [*rows[1], "odd!"], *rows[2:]]).encode(),
    "a second header": lambda rows: text_of([*rows[:4], *(row[::-1] for row in (rows[0], *rows[4:]))]).encode(),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_tables_from_a_spreadsheet(runs, copy, form):
    for path in copy.glob("*.tsv"):
        path.write_bytes(SAVED_AGAIN[form]([line.split("\t") for line in path.read_text().splitlines()]))
    outcome = command("compareRuns", runs / "base", copy, "--check")
    assert AGREEMENT in outcome.out and not outcome.err


@pytest.mark.parametrize(
    ("cell", "neighbours", "is_whole", "expected"),
    [
        ("2,50E-06", [], False, 2.5e-6),
        ("1,234", ["0,25"], False, 1.234),
        ("1,234", ["0.25"], False, 1234),
        ("1.234", [], True, 1234),
        ("59.000", ["4096.000"], True, 59),
        ("1.234,5", [], False, 1234.5),
        ("2\u00a0097\u00a0152", [], True, 2097152),
        ("\u22120.5", [], False, -0.5),
        ("25%", [], False, 0.25),
    ],
)
def test_numbers(cell, neighbours, is_whole, expected):
    assert parse_number(cell, neighbours, is_whole) == expected


def test_positions_that_excel_rounded_are_restored(tmp_path):
    iterations = range(47670, 47700)  # across 1e11, from where Excel shows six digits
    exact = [(k + 1) * ITERATION for k in iterations]
    six = caissa_run(tmp_path / "six", iterations, positions=lambda _, n: f"{n:.6G}" if n >= 1e11 else n)
    assert read(six)[0].progress.positions.tolist() == exact
    three = caissa_run(tmp_path / "three", iterations, positions=lambda _, n: f"{n:.2E}")
    assert_refused(command("compareRuns", six, three), "three-progress.tsv, line 2", "digits")


def test_a_row_that_a_crash_tore_is_skipped_with_a_warning(copy, warnings):
    rewrite(copy / "base-progress.tsv", lambda rows: [*rows[:3], rows[3][:4] + rows[4], *rows[5:]])
    (run,) = read_histories([copy])
    assert run.progress.positions.tolist()[:3] == [3072, 4096, 7168]
    assert len(warnings) == 1 and "line 4" in warnings[0]


@pytest.mark.parametrize(("text", "warning_count"), [("#REF!", 1), ("#NAME?", 1), ("#N/A", 1), ("# checked", 0)])
def test_a_spreadsheet_error_does_not_pass_for_a_comment(copy, warnings, text, warning_count):
    set_cell(copy / "base-weights.tsv", 1, "positions", text)
    (run,) = read_histories([copy])
    assert run.tables["weights"].keys[0] == (4096, "L1")
    assert ["line 2" in warning for warning in warnings] == [True] * warning_count


@pytest.mark.parametrize(
    ("row", "column", "text", "words"),
    [
        (3, "val_rmse", "oops", ["line 4", "val_rmse", "oops"]),
        pytest.param(3, "val_rmse", "1" + "%" * 5000, ["line 4", "not a number"], id="percent signs"),
        pytest.param(0, "lambda", "\t".join(f"note{k}" for k in range(300)), ["over 256 columns"], id="columns"),
        (3, "val_rmse", "24090", ["line 4", "decimal point"]),
        (3, "positions", "-5", ["line 4", "count"]),
        (0, "positions", "steps", ["no header"]),
        (0, "lambda", "val_rmse", ["2 columns named `val_rmse`"]),
    ],
)
def test_damage_is_named(runs, copy, row, column, text, words):
    set_cell(copy / "base-progress.tsv", row, column, text)
    assert_refused(command("compareRuns", runs / "base", copy), "base-progress.tsv", *words)


def test_a_header_before_every_row_is_read_in_one_pass(tmp_path):
    """In time that grows with the square of the headers, this would take minutes."""
    (tmp_path / "a-progress.tsv").write_text("".join(f"positions\tlambda\n{k}\t{k % 2}\n" for k in range(30_000)))
    assert read(tmp_path)[0].progress["lambda"].tolist() == [0, 1] * 15_000


def test_finding_runs(runs, tmp_path):
    first, second = (caissa_run(tmp_path / parent / "eval", range(2, 5)) for parent in ("monday", "friday"))
    assert [run.label for run in read(first, second, first)] == ["monday/eval", "friday/eval", "monday/eval (2)"]
    assert [run.label for run in read(tmp_path)] == ["friday/eval", "monday/eval"]
    (tmp_path / "empty").mkdir()
    assert_refused(command("compareRuns", first, tmp_path / "empty"), "empty", "-progress.tsv")
    assert_refused(command("compareRuns", first, tmp_path / "absent"), "absent", "No such file")
    for name in ("a", "b"):
        (tmp_path / f"{name}-progress.csv").write_text(f"positions,val_rmse\n{ord(name)},0.5\n")
    assert_refused(command("compareRuns", first, tmp_path), "several runs (a, b)")
    (run,) = read(tmp_path / "b-progress.csv")
    assert (run.label, run.progress.keys) == ("b", [(98, "")])
    assert math.isnan(run.progress["train_rmse"][0])


def test_settings_files_are_ordered_by_their_content(tmp_path):
    folder = caissa_run(tmp_path / "run", range(2, 5))
    for billions in (20, 100):
        path = folder / f"run-settings-resume-{billions}B.txt"
        path.write_text(f'startPositions={billions * 10**9}\r\n"device=a, b"\r\n', "utf-16")
        os.utime(path, (1000 - billions, 1000 - billions))
    processes = read(folder)[0].processes
    assert [int(process["startPositions"]) // 10**9 for process in processes] == [0, 20, 100]
    assert processes[1]["device"] == "a, b"
