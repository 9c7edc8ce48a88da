"""LEB128: seven bits a byte, the lowest first. Bit 7 is set in all bytes but the last, whose bit 6 is the sign.

A float's 32 bits count as an integer without a sign. Stockfish's blocks begin with a magic and their number of bytes.
"""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.layout import LEB128_MAGIC
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.simd import peek

BLOCK_HEADER = struct.Struct(f"<{len(LEB128_MAGIC)}sI")
LONGEST_VALUE = 5  # bytes
CUT_SHORT, TOO_LARGE = -1, -2


@compiled
def _encode(values: NDArray[np.signedinteger], out: NDArray[np.uint8]) -> int:
    """Most values take one byte or two, and a trained net mixes those too finely for a branch."""
    end = 0
    for index in range(len(values)):
        value = peek(values, index)
        while not -8192 <= value < 8192:
            out[end], end, value = value & 127 | 128, end + 1, value >> 7
        has_two = (value < -64) | (value >= 64)
        out[end], out[end + 1] = value & 127 | has_two << 7, value >> 7 & 127
        end += 1 + has_two
    return end


@compiled
def _encode_unsigned(values: NDArray[np.uint32], out: NDArray[np.uint8]) -> int:
    end = 0
    for index in range(len(values)):
        value = peek(values, index)
        while value >= 128:
            out[end], end, value = value & 127 | 128, end + 1, value >> 7
        out[end], end = value, end + 1
    return end


@compiled
def _decode(content: NDArray[np.uint8], at: int, values: NDArray[np.integer], is_signed: bool) -> int:
    """Returns where it has ended, or a fault."""
    for index in range(len(values)):
        value = bits = 0
        while bits == 0 or peek(content, at - 1) >= 128:
            if at == len(content):
                return CUT_SHORT
            if bits == 7 * LONGEST_VALUE:
                return TOO_LARGE
            value, bits, at = value | (peek(content, at) & 127) << bits, bits + 7, at + 1
        values[index] = value = value << 64 - bits >> 64 - bits if is_signed else value
        if peek(values, index) != value:
            return TOO_LARGE
    return at


def _as_integers(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint32) if values.dtype.kind == "f" else values


def encoded(values: np.ndarray) -> memoryview:
    out, integers = np.empty(values.size * (values.itemsize + 1) + 1, np.uint8), _as_integers(values)
    return out[: (_encode if integers is values else _encode_unsigned)(integers.ravel(), out)].data


def block_of(tensors: Sequence[np.ndarray]) -> list[bytes | memoryview]:
    pieces = list(map(encoded, tensors))
    return [BLOCK_HEADER.pack(LEB128_MAGIC, sum(map(len, pieces))), *pieces]


def decode_into(content: bytes, tensors: Sequence[np.ndarray]) -> None:
    """It raises ValueError with what is wrong."""
    at = 0
    for values in tensors:
        integers = _as_integers(values)
        if (at := _decode(np.frombuffer(content, np.uint8), at, integers, integers is values)) < 0:
            raise ValueError(
                "has too few values" if at == CUT_SHORT else f"has a value that does not fit {values.dtype}"
            )
    if at != len(content):
        raise ValueError("has too many values")
