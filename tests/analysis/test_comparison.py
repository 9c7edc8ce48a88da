import numpy as np
import pytest

from cudatrainer.analysis.measures import standard_error
from tests.analysis.folders import ITERATION, caissa_run, rewrite, section, set_cell
from tests.support import assert_refused, assert_warned, command, read_table


def compare(*arguments):
    outcome = command("compareRuns", *arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def progress(runs, name):
    return {int(row["positions"]): row for row in read_table(runs / name / f"{name}-progress.tsv")}


def test_two_real_runs(runs):
    outcome = compare(runs / "base", runs / "fast", "--weights")
    assert not outcome.err and max(map(len, outcome.out.splitlines())) <= 80
    assert "Weights" not in compare(runs / "base", runs / "fast").out
    assert section(outcome.out, "Settings that differ") == [["LR", "0.001", "0.003"]]
    base, fast = section(outcome.out, "Validation error at 12,288 positions (mean from 10,240 on)")
    means = [
        np.mean([float(progress(runs, name)[positions]["val_rmse"]) for positions in (10240, 11264, 12288)])
        for name in ("base", "fast")
    ]
    assert (base[-1], fast[-2]) == tuple(f"{mean:.6f}" for mean in means)
    assert fast[-1].startswith(f"{means[1] - means[0]:+.6f} +- ")
    last = read_table(runs / "fast" / "fast-weights.tsv")[-1]
    assert section(outcome.out, "Weights at 12,288")[-1][:3] == ["L3", "fast", f"{float(last['w_min']):+.4f}"]


def test_the_test_positions_that_moved_most(runs, copy):
    for row, text in ((-2, "-5000"), (-7, "9000"), (1, "19999")):
        set_cell(copy / "base-test-positions.tsv", row, "eval", text)
    rewrite(copy / "base-test-positions.tsv", lambda rows: [rows[0], *rows[:0:-1]])
    out = compare(runs / "base", copy).out
    _, changed, spreads = section(out, "Test positions")
    assert changed[:3] == ["copy", "+9000", "-5000"] and spreads[3] == "0"
    assert out.splitlines()[-4].split()[:3] == ["run", "NNNvNN", "closed-a"]


@pytest.mark.parametrize("other", ["fast", "resumed", "coarse"])
def test_the_joined_table_holds_every_row_of_both(runs, tmp_path, other):
    compare(runs / "base", runs / other, "--tsv", tmp_path / "joined.tsv")
    joined = {int(row["positions"]): row for row in read_table(tmp_path / "joined.tsv")}
    assert list(joined) == sorted(progress(runs, "base") | progress(runs, other))
    for name in ("base", other):
        found = {
            positions: float(row[f"{name}:val_rmse"]) for positions, row in joined.items() if row[f"{name}:val_rmse"]
        }
        assert found == {positions: float(row["val_rmse"]) for positions, row in progress(runs, name).items()}


def test_a_table_on_stdout_stands_alone(runs):
    lines = compare(runs / "base", runs / "twin", "--table", "test-positions", "--check", "--tsv").out.splitlines()
    assert lines[0] == "positions\tfen\tbase:index\ttwin:index\tbase:eval\ttwin:eval"
    assert len(lines) == 61 and all(line.count("\t") == 5 for line in lines)


def test_real_runs_that_were_resumed_or_have_longer_iterations(runs):
    assert ["resumed at", "never", "6.14K"] in section(compare(runs / "base", runs / "resumed").out, "Settings")
    assert "Validation error at 9,216 positions" in compare(runs / "base", runs / "coarse").out


def test_the_iteration_size_alone_makes_no_difference(tmp_path):
    def run(name, size, iterations):
        def curve(lag):
            return lambda _, positions: 0.4 - (positions - lag * size) * 1e-6

        return caissa_run(tmp_path / name, range(2, iterations), size, train_rmse=curve(0.5), val_rmse=curve(1))

    out = compare(run("fine", 1009, 300), run("coarse", 4001, 60)).out
    for subject in ("Training", "Validation"):
        assert float(section(out, f"{subject} error at 240,060")[1][3].split()[0]) == 0


def test_known_figures(tmp_path):
    noise = np.random.default_rng(1).normal(0, 0.001, 5000)
    first = caissa_run(tmp_path / "a", range(2, 5000))
    changes = {"val_rmse": lambda k, _: 0.12 + noise[k], "val_pnn_subset_rmse": 0.127, "loader_ms": 500}
    out = compare(first, caissa_run(tmp_path / "b", range(2, 4000), **changes)).out
    difference, _, error = section(out, f"Validation error at {4000 * ITERATION:,}")[1][-1].split()
    assert float(difference) == pytest.approx(noise[3920:4000].mean() - 0.005, abs=1e-6)
    assert float(error) == pytest.approx(0.001 / 80**0.5, rel=0.3)
    assert section(out, "Quantization")[1] == ["b", "0.125000", "0.127000", "+0.002000 +- 0.000000"]
    assert section(out, "Speed") == [
        ["a", "4.19M", "5.24M", "20.97M", "5.24M", "training"],
        ["b", "4.19M", "5.24M", "4.19M", "5.24M", "loading"],
    ]


def test_the_noise_allows_for_rows_that_resemble_their_neighbours():
    series = np.random.default_rng(2).normal(size=(400, 1000))
    for step in range(1, 1000):
        series[:, step] += 0.8 * series[:, step - 1]
    assert np.mean([standard_error(each) for each in series]) == pytest.approx(series.mean(axis=1).std(), rel=0.1)


def test_warnings_about_what_is_not_comparable(runs, copy, tmp_path):
    assert_warned(compare(runs / "base", runs / "reseeded"), "validation", "base", "reseeded", "(seed)")
    (copy / "base-settings.txt").unlink()
    assert_warned(compare(runs / "base", copy), "copy", "settings")
    first = caissa_run(tmp_path / "a", range(2, 9))
    assert not compare(first, first).err
    assert "trainer" in compare(first, runs / "base").err
    assert "differ (data)" in compare(first, caissa_run(tmp_path / "b", range(2, 9), settings={"dataBytes": 32})).err
    assert "lambda 0.125 and 0.9" in compare(first, caissa_run(tmp_path / "c", range(2, 9), **{"lambda": 0.9})).err


def test_settings_are_compared_by_meaning_and_over_resumes(tmp_path):
    first = caissa_run(tmp_path / "a", range(2, 9))
    second = caissa_run(tmp_path / "b", range(2, 9), settings={"LR": "9.99999975e-05", "ftInit": "0.1"})
    assert not {"LR", "ftInit"} & set(compare(first, second).out.split())
    resumed = (first / "a-settings.txt").read_text().replace("startPositions=0", "startPositions=8388608")
    (second / "b-settings-resume-0B.txt").write_text(resumed.replace("seed=12345", "seed=5"))
    outcome = compare(first, second)
    assert section(outcome.out, "Settings")[0] == ["seed", "12345", "12345, then 5 from 8.39M"]
    assert_warned(outcome, "b ", "validation", "8,388,608", "(seed)")


def test_runs_with_little_to_compare(tmp_path):
    early, late = caissa_run(tmp_path / "early", [2]), caissa_run(tmp_path / "late", range(9, 20), val_rmse=0.25)
    outcome = compare(early, late, caissa_run(tmp_path / "new", []))
    assert_warned(outcome, "common")
    assert_warned(outcome, "new ", "progress")
    assert [row[-1] for row in section(outcome.out, "Validation error")] == ["0.125000", "0.250000"]
    bare = caissa_run(tmp_path / "bare", range(9, 20))
    rewrite(bare / "bare-progress.tsv", lambda rows: [[row[1], row[6]] for row in rows])
    out = compare(late, bare).out
    assert section(out, "Training error")[1][2:] == ["-", "-"]
    assert section(out, "Validation error")[1][2:] == ["0.125000", "-0.125000 +- 0.000000"]


def test_bad_requests(runs, copy):
    table = copy / "base-weights.tsv"
    before = table.read_bytes()
    assert_refused(command("compareRuns", runs / "base", copy, "--tsv", table), table, "input")
    assert table.read_bytes() == before
    assert_refused(command("compareRuns", runs / "base", copy, "--tsv", copy / "no" / "x.tsv"), "missing")
    assert_refused(command("compareRuns", copy), "two runs")
    assert_refused(command("compareRuns", copy, copy, "--tolerance", "1"), "--check")
    assert_refused(command("compareRuns", copy, copy, "--check", "--tolerance", "nan"), "--tolerance")
