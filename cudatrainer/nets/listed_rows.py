"""The rows that examples have in each table, on the host. Training never needs this: each device finds its own."""

import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
from numba.core.errors import NumbaError
from numpy.typing import NDArray

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.own_inputs.input_set import OwnInputs, own_sets, require_no_faults
from cudatrainer.nets.own_inputs.program import explained
from cudatrainer.support.compile_cache import cached_cpu_kernel
from kernels.buffers import Lists
from kernels.cpu.listed import list_rows
from kernels.inputs.listing import index_tables
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Topology

COMPARED_POSITIONS = 1024


class _OnThisThread:
    def launch(self, kernel: Any, blocks: int, *arguments: object) -> None:
        cached_cpu_kernel(kernel)(np.array([0, blocks]), *arguments)

    def zero(self, buffer: np.ndarray) -> None:
        buffer.fill(0)


def _compiler_complaint(message: str, own: list[OwnInputs]) -> TrainerError:
    """numba's own message goes on for pages, through every function that led there."""
    names = {each.program.path.name: each.program.path for each in own}
    places = re.findall(r'File "(.*)", line (\d+)', message)
    place = next((f"{names[name]}, line {line}" for at, line in places if (name := Path(at).name) in names), None)
    reason = next(line for line in message.splitlines() if line.strip() and not line.startswith("Failed in"))
    return TrainerError(f"{place or own[0].program.path}: it cannot be compiled: {reason}")


def rows_by_table(features: NDArray[np.uint16], topology: Topology) -> list[NDArray[np.uint32]]:
    """Each table's as [perspective][entry], in no certain order. Among them are numbers beyond its last row."""
    tables = [features.reshape(-1, MAX_PIECES).astype(np.uint32)]
    if not topology.has_lists:
        return tables
    lists = Lists.allocated(topology, len(tables[0]) // 2, np.zeros)
    looked_up = index_tables(topology.input_sets)
    try:
        list_rows(_OnThisThread(), topology, features.ravel(), looked_up, lists)
    except NumbaError as error:
        if not (own := own_sets(topology)):
            raise
        raise _compiler_complaint(str(error), own) from None
    require_no_faults(topology, looked_up)
    rows, starts, lengths = map(np.asarray, lists)
    entries = np.arange(np.max(lengths, initial=0))
    found = rows[starts[:, None] + entries]
    found[entries >= lengths[:, None]] = topology.listed_starts[-1]
    return tables + [found - np.uint32(first) for first in topology.listed_starts[:-1]]  # an earlier table's wrap round


def rows_in_file(features: NDArray[np.uint16], architecture: Architecture) -> dict[str, list[list[int]]]:
    """By table, each perspective's rows in ascending order, as the engine numbers them."""
    topology, found = architecture.topology, {}
    orders = {part.tensor.name: part.rows_in_memory for part in architecture.layout.parts(topology)}
    for table, lists in zip(topology.tables, rows_by_table(features, topology), strict=True):
        numbers = np.arange(table.rows)
        if (in_memory := orders[f"{table.name} weights"]) is not None:
            numbers[in_memory] = np.arange(in_memory.shape[1])
        found[table.name] = [sorted(numbers[rows[rows < table.rows]].tolist()) for rows in lists]
    return found


def _in_python(inputs: OwnInputs, kinds: dict[int, int]) -> list[int]:
    bitboards = [0] * 12
    for square, kind in kinds.items():
        bitboards[kind] |= 1 << square
    try:
        rows = inputs.program.in_python(tuple(bitboards[:6]), tuple(bitboards[6:]))
        return sorted(itertools.islice(rows, inputs.max_active + 1))
    except Exception as error:
        raise inputs.fault(f"fails ({explained(error, inputs.program.path)})", kinds) from None


def check_own_functions(features: NDArray[np.uint16], topology: Topology) -> None:
    """A user's function means what it means in Python, so the compiled one is held against that on some positions."""
    if not own_sets(topology):
        return
    pieces, *listed = rows_by_table(features[:COMPARED_POSITIONS], topology)
    boards = [{row % 64: row % BUCKET_ROWS // 64 for row in rows if row < topology.ft.rows} for rows in pieces.tolist()]
    for inputs, lists in zip(topology.input_sets, listed, strict=True):
        for kinds, rows in zip(boards, lists, strict=True) if isinstance(inputs, OwnInputs) else ():
            assert isinstance(inputs, OwnInputs)
            if (compiled := sorted(rows[rows < inputs.rows].tolist())) != (expected := _in_python(inputs, kinds)):
                raise inputs.fault(
                    f"yields {expected} in Python but {compiled} when compiled, where integers have 64 bits and a "
                    "bitboard with h8 is below 0,",
                    kinds,
                )
