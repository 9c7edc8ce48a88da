"""What the listed tables add to CUDA's forward pass: the sums of their rows."""

import numpy as np

from kernels.buffers import Batch, Buffer, PassWeights
from kernels.cuda.intrinsics import load2, load4, pick_bytes
from kernels.cuda.kernel import add4, device_function
from kernels.cuda.types import Floats, Four, Words, u32

SIGN_BITS = 0x80808080
ODD_BYTES = 0x4341  # picks the bytes 1 and 3 of a word, each as a uint16
STRETCH = 256  # entries. So many bytes add up to less than 2**16


def list_inputs(batch: Batch, weights: PassWeights, dtype: type[np.generic]) -> tuple[Buffer, ...]:
    """A kernel's `Lists` and their table. One that is compiled without them reads none of these."""
    if batch.lists is None:
        return batch.slots, batch.slots, batch.slots, batch.slots.view(dtype)
    return *batch.lists, weights.tables[1].view(dtype)


@device_function
def _add_bytes(sums: Four[int], table: Words, at: int) -> Four[int]:
    """Adds eight int8, each made 128 larger. Each word is summed whole, and its odd bytes again as two uint16."""
    low, high = load2(table, at)
    low, high = u32(low ^ SIGN_BITS), u32(high ^ SIGN_BITS)
    odd_low, odd_high = pick_bytes(low, 0, ODD_BYTES), pick_bytes(high, 0, ODD_BYTES)
    return u32(sums[0] + low), u32(sums[1] + high), u32(sums[2] + odd_low), u32(sums[3] + odd_high)


@device_function
def _plus_halves(totals: Four[int], low: int, high: int, excess: int) -> Four[int]:
    """Only the low 16 bits of a total count."""
    first, second = u32(totals[0] + low - excess), u32(totals[1] + (low >> 16) - excess)
    return first, second, u32(totals[2] + high - excess), u32(totals[3] + (high >> 16) - excess)


@device_function
def add_listed_rows(
    firsts: Four[int], seconds: Four[int], rows: Words, at: int, length: int, table: Words, pairs: int, pair: int
) -> tuple[Four[int], Four[int]]:
    """Adds the int8 rows of the list that begins at `at` to the two columns of four pairs."""
    row_words, lane_at, end = u32(pairs >> 1), u32(pair >> 1), u32(at + ((length + 3) >> 2 << 2))
    while at != end:
        sums, stop = (u32(0), u32(0), u32(0), u32(0)), min(u32(at + STRETCH), end)
        excess = u32(128 * (stop - at))  # the filling's bytes are made larger too
        while at != stop:
            for row in load4(rows, at):
                sums = _add_bytes(sums, table, row * row_words + lane_at)
            at = u32(at + 4)
        # The whole words' sum, less that of the odd bytes, leaves that of the even ones.
        firsts = _plus_halves(firsts, u32(sums[0] - (sums[2] << 8)), u32(sums[1] - (sums[3] << 8)), excess)
        seconds = _plus_halves(seconds, sums[2], sums[3], excess)
    return firsts, seconds


@device_function
def add_listed_floats(
    sums: Four[float], rows: Words, at: int, length: int, table: Floats, width: int, column: int
) -> Four[float]:
    """The float weights have no row for the filling."""
    end = u32(at + length)
    while at != end:
        sums, at = add4(sums, load4(table, rows[at] * width + column)), u32(at + 1)
    return sums
