"""The losses, the update rules and the roundings, written once for both devices. `activations.py` has more formulas.

A formula is a plain function of the operations below, which say in NumPy what they mean. Each device compiles it
with operations of its own: CUDA on a thread's scalars (`cuda/kernel.py`), the CPU on vectors (`cpu/operations.py`),
and `exportInference` on C text. A formula may use these operations and + - * / >> < > & |, but no other formula.
Its float constants must be 32 bits wide.
"""

import functools
import types
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

Value: TypeAlias = float  # on the CPU, a vector of them
Number = TypeVar("Number", int, float)
Step = TypeVar("Step")
Formula = TypeVar("Formula", bound=Callable[..., object])

f32 = cast(type[float], np.float32)
ZERO, HALF, ONE, TWO = f32(0), f32(0.5), f32(1), f32(2)
SHORT_ONE = f32(65535)
LARGEST_WHOLE = f32(2047 << 20)  # fits int32
SMALLEST_MISS = f32(1e-12)
# Adding this with the value's sign, then truncating, rounds every float32 half away from zero.
JUST_UNDER_HALF = f32(np.nextafter(np.float32(0.5), np.float32(0)))


def clamp(value: Number, low: Number, high: Number) -> Number:
    return np.clip(value, low, high)


def larger(value: Number, bound: Number) -> Number:
    return np.maximum(value, bound)


def smaller(value: Number, bound: Number) -> Number:
    return np.minimum(value, bound)


def quotient(value: int, divisor: int) -> int:
    """Divides by a positive integer, towards zero."""
    return np.sign(value) * (np.abs(value) // divisor)


def where(condition: bool, chosen: Value, otherwise: float) -> Value:
    return cast(Value, np.where(condition, chosen, otherwise))


def sigmoid(value: float) -> float:
    return 1 / (1 + np.exp(-value))


def power(base: float, exponent: float) -> float:
    """The base is a positive scalar."""
    return base**exponent


# The engine's floats must be the same on every device. And an idle FT row replays its missed steps at another call
# site, where it must round exactly as it would have. So those leave no rounding to the compiler, and use these.


def multiply(a: Value, b: Value) -> Value:
    return a * b


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return a * b + c


def scaled_square(factor: float, value: Value) -> Value:
    return factor * value * value


def quotient_plus_product(dividend: Value, divisor: Value, a: Value, b: Value) -> Value:
    return dividend / divisor + a * b


def square_root(value: Value) -> Value:
    return np.sqrt(value)


def flush(value: Value) -> Value:
    """A device may make a value zero here if it is close to the denormals."""
    return value


def formula_compiler(jit: Callable[..., object], **operations: object) -> Callable[[Formula], Formula]:
    """Gives the function with which a device compiles a formula: a copy of it that sees the device's `operations`."""

    @functools.cache
    def compiled(formula: types.FunctionType) -> object:
        return jit(types.FunctionType(formula.__code__, formula.__globals__ | operations))

    return cast(Callable[[Formula], Formula], compiled)


def scalar_compiler(jit: Callable[..., object], **operations: object) -> Callable[[Formula], Formula]:
    """The same for scalars, on which the simplest operations are alike on every device."""
    return formula_compiler(
        jit,
        clamp=jit(lambda value, low, high: min(max(value, low), high)),
        larger=jit(lambda value, bound: max(value, bound)),
        smaller=jit(lambda value, bound: min(value, bound)),
        quotient=jit(lambda value, divisor: -(-value // divisor) if value < 0 else value // divisor),
        where=jit(lambda condition, chosen, otherwise: chosen if condition else otherwise),
        **operations,
    )


def product_of(value: Value, gate: Value) -> Value:
    return multiply(value, gate)


def whole_product_of(value: int, gate: int, one: int) -> int:
    return quotient(value * gate, one)


def fused(total: Value, unit: float, bias: Value) -> Value:
    return multiply_add(total, unit, bias)


def rescaled(value: int, multiplier: int, divisor: int, shift: int) -> int:
    """Applies a `links.Rescale`."""
    return (quotient(value * multiplier, divisor) if divisor > 1 else value * multiplier) >> shift


def before_truncating(value: Value, scale: float) -> Value:
    """The float that truncates to round(value * scale), half away from zero, or to the nearest that fits int32."""
    scaled = clamp(multiply(value, scale), -LARGEST_WHOLE, LARGEST_WHOLE)
    return where(scaled < ZERO, scaled - JUST_UNDER_HALF, scaled + JUST_UNDER_HALF)


def in_16_bits(accumulator: Value) -> Value:
    """A float accumulator over its top, to be truncated to uint16. It becomes 0 or SHORT_ONE only if it was clamped."""
    inside = clamp(accumulator * SHORT_ONE + HALF, ONE, SHORT_ONE - ONE)
    return where(accumulator > ZERO, where(accumulator < ONE, inside, SHORT_ONE), ZERO)


class Loss(NamedTuple):
    """`abs(score - target) ** exponent`, where the score is the mean of `sigmoid(slope * logit +- offset)`.

    The default is the squared error of a plain sigmoid. An offset gives nnue-pytorch's curve, which is flat around 0.
    """

    exponent: float = TWO
    slope: float = ONE
    offset: float = ZERO


def error_and_delta(logit: float, target: float, loss: Loss) -> tuple[float, float]:
    """One position's squared error, which the tables report under any loss, and the loss's gradient at the output."""
    if (loss.exponent == TWO) & (loss.slope == ONE) & (loss.offset == ZERO):
        score = sigmoid(logit)
        miss = score - target
        return miss * miss, TWO * miss * score * (ONE - score)
    win, win_or_draw = sigmoid(loss.slope * logit - loss.offset), sigmoid(loss.slope * logit + loss.offset)
    miss = HALF * (win + win_or_draw) - target
    steepness = HALF * loss.slope * (win * (ONE - win) + win_or_draw * (ONE - win_or_draw))
    at_score = loss.exponent * miss * power(max(abs(miss), SMALLEST_MISS), loss.exponent - TWO)
    return miss * miss, at_score * steepness


class AdamStep(NamedTuple):
    """The constants of one tensor's step, which a kernel gets as float32. Every update rule is a choice of these."""

    beta1: float
    beta2: float
    gain1: float  # 1 - beta1
    gain2: float  # 1 - beta2
    rate: float  # the learning rate, with any correction of the first moment's bias
    unbias2: float  # the same correction of the second moment; with 0, the step does not depend on that moment
    decay: float  # the learning rate times the weight decay
    looks_ahead: float  # 1 if the step ends in `look_ahead`, else 0
    epsilon: float
    clip: float


STEP_FLOATS = len(AdamStep._fields)
CHANGING = slice(4, 8)  # the constants that differ between the steps of an iteration


class LayerStep(NamedTuple, Generic[Step]):
    """For each of a layer's tensors an AdamStep, or the place in a device's memory that holds one."""

    weights: Step
    biases: Step
    factorizer: Step  # not read in a layer that has none


def adamw(weight: Value, first: Value, second: Value, gradient: Value, step: AdamStep) -> tuple[Value, Value, Value]:
    """The weight and its two moments after a step. A weight that is beyond its clip can only move inwards."""
    first = flush(multiply_add(step.beta1, first, multiply(step.gain1, gradient)))
    second = flush(multiply_add(step.beta2, second, scaled_square(step.gain2, gradient)))
    deviation = square_root(multiply(second, step.unbias2)) + step.epsilon
    move = quotient_plus_product(multiply(step.rate, first), deviation, step.decay, weight)
    return clamp(weight - move, smaller(weight, -step.clip), larger(weight, step.clip)), first, second


def within_shared_clip(weight: Value, shared: Value, sum_before: Value, clip: float) -> Value:
    """A dense layer's clip also holds for its sum with its factorizer. Only the layer's own weight gives way."""
    total = weight + shared
    excess = total - clamp(total, smaller(sum_before, -clip), larger(sum_before, clip))
    return clamp(weight - excess, smaller(weight, -clip), larger(weight, clip))


def look_ahead(weight: Value, slow_weight: Value) -> Value:
    """Ranger keeps a second, slow copy of each weight. Every few steps the two meet halfway, and go on from there."""
    return multiply(HALF, weight + slow_weight)


def running_mean(mean: Value, value: Value, share: float) -> Value:
    return multiply_add(share, value - mean, mean)
