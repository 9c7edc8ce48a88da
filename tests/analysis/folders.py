"""Edits tables, and writes folders with known figures in the manner of Caissa's trainer."""

import re

from cudatrainer.runs.tables import PROGRESS_COLUMNS

ITERATION = 2097152


def rewrite(path, change):
    """`change` takes and returns the rows, as lists of cells."""
    rows = [line.split("\t") for line in path.read_text().splitlines()]
    path.write_text("".join("\t".join(row) + "\n" for row in change(rows)))


def set_cell(path, row, column, text):
    def change(rows):
        rows[row][rows[0].index(column)] = text
        return rows

    rewrite(path, change)


def caissa_run(folder, iterations, size=ITERATION, settings=(), **columns):
    """A column is a constant, or a function of the iteration and the positions after it."""
    folder.mkdir(parents=True)
    defaults = {
        "iteration": lambda iteration, _: iteration,
        "positions": lambda _, positions: positions,
        "elapsed_s": lambda iteration, _: 0.5 * iteration,
        "train_ms": 400,
        "loader_ms": 100,
        "validation_ms": 50,
    }
    cells = [(defaults | columns).get(name, 0.125) for name in PROGRESS_COLUMNS]
    rows = ([cell(k, (k + 1) * size) if callable(cell) else cell for cell in cells] for k in iterations)
    lines = ["\t".join(map(str, row)) + "\n" for row in (PROGRESS_COLUMNS, *rows)]
    (folder / f"{folder.name}-progress.tsv").write_text("".join(lines))
    recorded = {"build": "Caissa 2.0", "startPositions": 0, "seed": 12345, "LR": "0.0001", "dataFiles": 2}
    recorded |= {"dataBytes": 64000, "positionsPerIteration": size, "validationPositions": 262144} | dict(settings)
    (folder / f"{folder.name}-settings.txt").write_text("".join(f"{k}={v}\n" for k, v in recorded.items()))
    return folder


def section(text, title):
    """The rows of a printed section, as lists of cells, without its header. It joins a table that was cut to fit."""
    (found,) = (part for part in text.split("\n\n") if part.startswith(title))
    header, *rows = (re.split(" {2,}", line.strip()) for line in found.splitlines() if re.match("  [^ ]", line))
    count = next((index for index, row in enumerate(rows) if row[0] == header[0]), len(rows))
    return [[*rows[i], *(cell for row in rows[i + count + 1 :: count + 1] for cell in row[1:])] for i in range(count)]
