"""A run's folder for Python programs."""

from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from cudatrainer.analysis.history import read_histories
from cudatrainer.analysis.output import some_of
from cudatrainer.analysis.sheets import ALL_LAYOUTS, WHOLE_COLUMNS, Sheet, SheetLayout
from cudatrainer.errors import TrainerError
from cudatrainer.support.path_arguments import path_argument

Table: TypeAlias = dict[str, np.ndarray]  # by column, as `pandas.DataFrame` takes it


class RunTables(NamedTuple):
    progress: Table
    weights: Table
    test_positions: Table
    results: Table
    settings: dict[str, str]  # of its last process, as the settings file spells them


def _table(sheet: Sheet, layout: SheetLayout) -> Table:
    table = {name: sheet[name] for name in (*layout.columns, *sheet.columns)}
    table |= {n: table[n].astype(np.int64) for n in WHOLE_COLUMNS if n in table and (abs(table[n]) < 2**53).all()}
    subjects = {layout.subject: np.array([subject for _, subject in sheet.keys], object)} if layout.subject else {}
    return table | {"positions": sheet.positions} | subjects


def read_run(folder: str | Path) -> RunTables:
    """Reads a run of ours or Caissa's, finished or not. A missing table has no rows, and a missing number is NaN."""
    run, *others = read_histories([path_argument("folder", folder)])
    if others:
        raise TrainerError(f"{folder}: it holds several runs, {some_of([r.label for r in (run, *others)])}; give one")
    progress, weights, tests, results = (_table(run.tables[name], layout) for name, layout in ALL_LAYOUTS.items())
    return RunTables(progress, weights, tests, results, run.processes[-1] if run.processes else {})
