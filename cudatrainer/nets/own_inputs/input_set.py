"""The input set of a user's function.

An architecture has only the function's name and hash. So no stored file can bring code along, and the function is at
hand only in a process that has been given an architecture file which names it.
"""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudatrainer.errors import TrainerError
from cudatrainer.nets.own_inputs.program import Program
from cudatrainer.nets.own_inputs.translation import compiled_for, rewritten, tables_of
from kernels.inputs.listing import LETTERS, TYPES, Board, i64
from kernels.spec import Toolkit, Topology

# A set's index tables begin with its faults: how many boards had one, and of the first, what it was and the board.
FAULTS, LENGTH, STRAY_ROW, BOARD = range(4)
FAULT_WORDS = BOARD + 5

C_TEXT = """\
/* The engine supplies this function, which must list the rows that the Python function {name} yields.
 * It gets one side's view as bitboards of PNBRQK, writes at most {max_active} rows below {rows},
 * and returns how many. */
int nnue_own_{name}(const uint64_t own[6], const uint64_t enemy[6], int *rows);

static inline int {function}(const int board[64], int *rows) {{
    uint64_t pieces[12] = {{0}};
    for (int square = 0; square < 64; square++)
        if (board[square] >= 0) pieces[board[square]] |= (uint64_t)1 << square;
    return nnue_own_{name}(pieces, pieces + 6, rows);
}}"""

_loaded: dict[str, Program] = {}


def load_function(path: Path, name: str) -> str:
    """Runs the file, and returns the function's hash."""
    program = Program.load(path, name)
    rewritten(program, 0)  # what it refuses should show at once
    _loaded[program.hash] = program
    return program.hash


def fen_of(kinds: dict[int, int]) -> str:
    """From each piece's kind by its square. The own pieces are White's."""
    cells = "".join((LETTERS + LETTERS.lower())[kinds[at]] if at in kinds else "." for at in range(64))
    placement = "/".join(cells[first : first + 8] for first in range(56, -1, -8))
    return re.sub(r"\.+", lambda gap: str(len(gap[0])), placement) + " w"


@dataclass(frozen=True)
class OwnInputs:
    function: str
    hash: str
    rows: int
    max_active: int

    @property
    def title(self) -> str:
        return self.function

    def require_function(self) -> None:
        if self.hash not in _loaded:
            raise TrainerError(
                f"the net's inputs need the Python function {self.function}, and a net or a checkpoint holds no code; "
                "give --arch with the architecture file that names it"
            )

    @property
    def program(self) -> Program:
        self.require_function()
        return _loaded[self.hash]

    @property
    def index_tables(self) -> NDArray[np.int64]:
        return np.concatenate([np.zeros(FAULT_WORDS, np.int64), *tables_of(self.program).values()], axis=None)

    def lister(self, device: Toolkit, at: int, first_row: int) -> Any:
        row_count, room, fetch_and_add = self.rows, self.max_active, device.fetch_and_add

        @device.jit
        def put(listed: tuple[Any, int, int, int], row: int) -> tuple[Any, int, int, int]:
            """A stray row is never 0, so that stands for none."""
            rows, start, length, stray_row = listed
            if not 0 <= row < row_count:
                return rows, start, length, row
            if length < room:
                rows[start + length] = first_row + row
            return rows, start, length + 1, stray_row

        @device.jit
        def kind(board: Board, number: int) -> int:
            low = (board.ones if number & 1 else ~board.ones) & (board.twos if number & 2 else ~board.twos)
            high = (board.fours if number & 4 else ~board.fours) & (board.eights if number & 8 else ~board.eights)
            return board.occupied & low & high

        @device.jit
        def side(b: Board, k: int) -> tuple[int, ...]:
            return kind(b, k), kind(b, k + 1), kind(b, k + 2), kind(b, k + 3), kind(b, k + 4), kind(b, k + 5)

        list_rows = compiled_for(device, self.program, at + FAULT_WORDS, put)

        @device.jit
        def append_rows(board: Board, tables: Any, rows: Any, end: int) -> int:
            empty = rows, i64(end), i64(0), i64(0)
            _, _, length, stray_row = list_rows(tables, empty, side(board, i64(0)), side(board, i64(TYPES)))
            if (length > room or stray_row) and fetch_and_add(tables, at + FAULTS, 1) == 0:
                tables[at + LENGTH], tables[at + STRAY_ROW], tables[at + BOARD] = length, stray_row, board.occupied
                for bit, plane in enumerate((board.ones, board.twos, board.fours, board.eights)):
                    tables[at + BOARD + 1 + bit] = plane
            return end + min(length, room)

        return append_rows

    def c_text(self, function: str) -> str:
        return C_TEXT.format(name=self.function, function=function, rows=self.rows, max_active=self.max_active)

    def fault(self, problem: str, kinds: dict[int, int]) -> TrainerError:
        return TrainerError(
            f'{self.program.path}: {self.function} {problem} in the position "{fen_of(kinds)}", '
            "which is turned and mirrored so that `own` is White"
        )

    def require_no_fault(self, tables: NDArray[np.int64]) -> None:
        faults, length, stray_row, occupied, *planes = tables[:FAULT_WORDS].tolist()
        if faults:
            squares = (square for square in range(64) if occupied >> square & 1)
            kinds = {at: sum((plane >> at & 1) << bit for bit, plane in enumerate(planes)) for at in squares}
            stray = f"yields the row {stray_row}, which is outside 0 to {self.rows - 1},"
            raise self.fault(
                stray if stray_row else f"yields {length} rows, and maxActive is {self.max_active},", kinds
            )


def own_sets(topology: Topology) -> list[OwnInputs]:
    return [each for each in topology.input_sets if isinstance(each, OwnInputs)]


def require_no_faults(topology: Topology, index_tables: NDArray[np.int64]) -> None:
    """From the tables of all the input sets, as a device has left them."""
    starts = itertools.accumulate((len(each.index_tables) for each in topology.input_sets), initial=0)
    for inputs, at in zip(topology.input_sets, starts, strict=False):
        if isinstance(inputs, OwnInputs):
            inputs.require_no_fault(index_tables[at:])
