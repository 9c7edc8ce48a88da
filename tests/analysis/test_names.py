"""A run's name may be any that a folder can have."""

from tests.analysis.folders import caissa_run
from tests.support import succeed


def joined_runs(folder, names):
    for name in names:
        caissa_run(folder / name, range(2, 5))
    header = succeed("compareRuns", folder, "--tsv").split("\n")[0].split("\t")
    return sorted(cell.removesuffix(":val_rmse") for cell in header if cell.endswith(":val_rmse"))


def test_no_run_is_left_out_for_its_name(tmp_path):
    assert joined_runs(tmp_path, ["a\nb", "a\tb", "~c"]) == ["a?b", "a?b (2)", "~c"]


def test_no_header_cell_is_a_formula(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", '"=1"', " =1"]
    assert joined_runs(tmp_path, [*names, "lr=1"]) == sorted([*(f"'{name}" for name in names), "lr=1"])
