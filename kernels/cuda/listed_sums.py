"""What threats add to CUDA's forward pass: the sums of TI's rows."""

import numpy as np

from kernels.buffers import Batch, Buffer, PassWeights
from kernels.cuda.intrinsics import load2, load4, pick_bytes
from kernels.cuda.kernel import add4, device_function
from kernels.cuda.types import Floats, Four, Words, u32
from kernels.inputs.threats import LIST_WORDS

SIGN_BITS = 0x80808080
ODD_BYTES = 0x4341  # picks the bytes 1 and 3 of a word, each as a uint16


def threat_inputs(batch: Batch, weights: PassWeights, dtype: type[np.generic]) -> tuple[Buffer, Buffer, Buffer]:
    """A kernel's lists, their lengths and the table. One that is compiled without threats reads none of them."""
    if batch.threats is None:
        return batch.slots, batch.slots, batch.slots.view(dtype)
    return batch.threats.words, batch.threats.lengths, weights.tables[1].view(dtype)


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
def add_threat_rows(
    firsts: Four[int], seconds: Four[int], words: Words, length: int, slot: int, table: Words, pairs: int, pair: int
) -> tuple[Four[int], Four[int]]:
    """Adds a slot's int8 rows to the two columns of four pairs. MAX_THREATS bytes add up to less than 2**16."""
    sums, row_words, lane_at = (u32(0), u32(0), u32(0), u32(0)), u32(pairs >> 1), u32(pair >> 1)
    filled = u32((length + 3) >> 2 << 2)
    at, end = u32(slot * LIST_WORDS), u32(slot * LIST_WORDS + (filled >> 1))
    while at != end:
        for both in load2(words, at):
            sums = _add_bytes(sums, table, (both & 0xFFFF) * row_words + lane_at)
            sums = _add_bytes(sums, table, (both >> 16) * row_words + lane_at)
        at = u32(at + 2)
    # The whole words' sum, less that of the odd bytes, leaves that of the even ones.
    even_low, even_high = u32(sums[0] - (sums[2] << 8)), u32(sums[1] - (sums[3] << 8))
    excess = u32(128 * filled)  # the filling's bytes were made larger too
    return _plus_halves(firsts, even_low, even_high, excess), _plus_halves(seconds, sums[2], sums[3], excess)


@device_function
def add_float_threat_rows(
    sums: Four[float], words: Words, length: int, slot: int, table: Floats, width: int, column: int
) -> Four[float]:
    """The float weights have no row for the filling."""
    entry = u32(0)
    while entry < length:
        row = u32(words[u32(slot * LIST_WORDS + (entry >> 1))] >> 16 * (entry & 1) & 0xFFFF)
        sums, entry = add4(sums, load4(table, row * width + column)), u32(entry + 1)
    return sums
