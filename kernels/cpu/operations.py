"""The operations of `kernels.formulas`, on vectors."""

import math
import operator

import numpy as np

from kernels import formulas
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Vec, clamp, fma, larger, magnitude, smaller, spread, sqrt, total, where, zeroed

# The moments of an unused row decay for ever, and a CPU is many times slower on denormal numbers.
NEGLIGIBLE = 1e-30


@inline
def _sigmoid(value: float) -> float:
    return 1 / (1 + math.exp(-np.float64(value)))


@inline
def _power(base: float, exponent: float) -> float:
    return math.exp(exponent * math.log(base))


@inline
def _scaled_square(factor: float, value: Vec) -> Vec:
    return value * value * factor


@inline
def _quotient_plus_product(dividend: Vec, divisor: Vec, a: Vec, b: Vec) -> Vec:
    return fma(b, a, dividend / divisor)


@inline
def _flush(value: Vec) -> Vec:
    return zeroed(magnitude(value) < NEGLIGIBLE, value)  # a NaN stays


vector_formula = formulas.formula_compiler(
    inline,
    clamp=clamp,
    larger=larger,
    smaller=smaller,
    where=where,
    multiply=operator.mul,
    multiply_add=fma,
    scaled_square=_scaled_square,
    quotient_plus_product=_quotient_plus_product,
    square_root=sqrt,
    flush=_flush,
)
scalar_formula = formulas.scalar_compiler(
    inline,
    sigmoid=_sigmoid,
    power=_power,
    multiply=operator.mul,
    multiply_add=inline(lambda a, b, c: total(fma(spread(a, 1), b, c))),
)
