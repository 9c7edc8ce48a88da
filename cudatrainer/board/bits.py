"""Bit counting and counter-based random numbers for compiled code."""

import hashlib
from typing import cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kernels.cpu.inlining import inline
from kernels.cpu.simd import Generated, Values

int64 = cast(type[int], np.int64)


@intrinsic
def highest_bit(_: object, word: types.Type) -> Generated:
    """The index of the highest set bit; -1 if there is none."""

    def generate(_: object, builder: ir.IRBuilder, __: object, arguments: Values) -> ir.Value:
        return builder.sub(ir.IntType(64)(63), builder.ctlz(arguments[0], ir.IntType(1)(0)))

    return types.int64(types.int64), generate


@intrinsic
def swap_bytes(_: object, word: types.Type) -> Generated:
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.bswap(arguments[0])


def random_key(*place: int | str) -> int:
    """The key of the random numbers at one place of a run, such as (seed, "training", window)."""
    digest = hashlib.blake2b(" ".join(map(str, place)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@inline
def random_bits(key: int, index: int) -> int:
    """The index-th 64-bit output of SplitMix64 under `key`, as an int64."""
    x = np.uint64(key) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int64(x ^ (x >> np.uint64(31)))


@inline
def uniform(bits: int) -> float:
    """A number in [0, 1) from the low 32 bits."""
    return (bits & 0xFFFFFFFF) * 2.0**-32
