import pytest

from cudatrainer.analysis.ranking import t_test
from tests.analysis.folders import ITERATION, caissa_run, section
from tests.support import assert_warned, command, succeed


def sweep(folder, **errors):
    """Runs of each setting, with these final errors. An error may be a pair, with that of the average."""
    for number, (name, by_seed) in enumerate(errors.items(), 1):
        for seed, error in enumerate(by_seed, 1):
            settings = {"seed": seed, "validationSeed": 9, "LR": number, "stopAt": 8 * ITERATION, "threads": seed}
            settings |= {"validationData": "held-out"}
            run = caissa_run(folder / f"{name},seed={seed}", range(2, 8 if error else 5), settings=settings)
            if error:
                cells = 8 * ITERATION, *(error if isinstance(error, tuple) else (error, ""))
                text = "positions\tval_rmse\taverage_val_rmse\n" + "\t".join(map(str, cells)) + "\n"
                (run / f"{run.name}-results.tsv").write_text(text)
    return folder


def test_a_folder_is_ranked_by_the_mean_over_seeds(tmp_path):
    outcome = command("compareRuns", sweep(tmp_path, slow=[0.21, 0.22, 0.23], fast=[0.11, 0.12, 0.13], late=[None]))
    assert outcome.out.startswith("Ranking") and not outcome.err
    assert section(outcome.out, "Ranking") == [
        ["fast", "3", "0.120000", "0.010000"],
        ["slow", "3", "0.220000", "0.010000", "+0.100000"],
    ]
    # t is 12.25 at 4 degrees of freedom.
    assert "fast leads slow by 0.100000 +- 0.008165, which exceeds the noise (p = 0.00026)" in outcome.out
    assert "Not ranked, for want of a result: late,seed=1." in outcome.out
    assert section(outcome.out, "Settings") == [["late", "LR", "3", "2"], ["slow", "LR", "1", "2"]]
    assert max(map(len, outcome.out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ({"a": [0.1, 0.2], "b": [0.12, 0.22]}, "is within the noise"),
        ({"a": [0.1], "b": [0.2, 0.3]}, "noise is unknown"),
    ],
)
def test_a_lead_may_prove_nothing(tmp_path, errors, verdict):
    assert verdict in succeed("compareRuns", sweep(tmp_path, **errors))


def test_the_average_is_ranked_beside_its_run(tmp_path):
    out = succeed("compareRuns", sweep(tmp_path, a=[(0.3, 0.1)], b=[0.2]))
    assert [row[0] for row in section(out, "Ranking")] == ["a (average)", "b", "a"]


def test_twins_are_no_two_seeds_and_other_validation_sets_are_ranked_apart(runs):
    assert [row[:2] for row in section(succeed("compareRuns", runs / "base", runs / "twin"), "Ranking")] == [
        ["base", "1"],
        ["twin", "1"],
    ]
    outcome = command("compareRuns", runs / "base", runs / "reseeded", runs / "fast")
    assert_warned(outcome, "--validationSeed")
    first, second = (
        section(outcome.out, f"Ranking by the final validation error, on validation set {k}") for k in (1, 2)
    )
    assert [[row[0] for row in rows] for rows in (first, second)] == [["fast", "base"], ["reseeded"]]
    assert "fast leads base" in outcome.out and outcome.out.count("leads") == 1


def test_runs_without_results_are_ranked_where_all_have_been(tmp_path):
    caissa_run(tmp_path / "long", range(2, 90), val_rmse=lambda k, _: 0.3 if k < 20 else 0.1)
    caissa_run(tmp_path / "short", range(2, 9), val_rmse=0.2, settings={"LR": 1})
    assert [row[::2] for row in section(succeed("compareRuns", tmp_path), "Ranking")] == [
        ["short", "0.200000"],
        ["long", "0.300000", "+0.100000"],
    ]


@pytest.mark.parametrize(("t", "freedom"), [(12.706, 1), (4.303, 2), (2.571, 5), (1.984, 100)])
def test_the_critical_values_of_students_t(t, freedom):
    assert t_test(t, freedom) == pytest.approx(0.05, abs=1e-4)
