"""What the CUDA kernels need beyond numba.cuda: wide accesses and a few PTX instructions.

Each is written twice. The Python function says what it does, and is what the simulator runs. The PTX
above it, or the function after it, is what the compiler uses in its place.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeAlias, cast

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.core.base import BaseContext
from numba.cuda.extending import intrinsic, overload
from numba.cuda.typing.templates import Signature
from numpy.typing import DTypeLike

from kernels.cuda.types import Four, Pointer, T, i32, u32
from kernels.formulas import Formula, f32

I32 = ir.IntType(32)
F32, U32, S32 = types.float32, types.uint32, types.int32
SHARED_SPACE = 3
DP2A_TWICE = "{{ .reg .s32 low; dp2a.lo.{0}.s32 low, $1, $3, $4; dp2a.hi.{0}.s32 $0, $2, $3, low; }}"

Values: TypeAlias = Sequence[ir.Value]
Generated: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]  # a call's types, and what emits its code


def _compiled_as(twin: Callable[..., object]) -> Callable[[Callable[..., Generated]], None]:
    """Compiles calls of `twin` with the decorated intrinsic."""

    def register(definition: Callable[..., Generated]) -> None:
        generated = intrinsic(definition)
        overload(twin, strict=False, jit_options={"forceinline": True})(lambda *_: lambda *args: generated(*args))

    return register


def _instruction(text: str, signature: Signature) -> Generated:
    """PTX on 32-bit registers, the first of which is the result."""
    constraints = "=" + ",".join("f" if t == F32 else "r" for t in (signature.return_type, *signature.args))

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        prototype = ir.FunctionType(context.get_value_type(signature.return_type), [a.type for a in arguments])
        return builder.asm(prototype, text, constraints, arguments, side_effect=text.startswith("shfl"))

    return signature, generate


def _in_ptx(text: str, signature: Signature) -> Callable[[Formula], Formula]:
    """Compiles calls of the decorated function as this PTX."""

    def register(twin: Formula) -> Formula:
        code = _instruction(text, signature)
        by_arity = lambda _, a: code, lambda _, a, b: code, lambda _, a, b, c: code, lambda _, a, b, c, d: code
        _compiled_as(twin)(by_arity[len(signature.args) - 1])
        return twin

    return register


def _vector_address(
    context: BaseContext,
    builder: ir.IRBuilder,
    memory: types.Type,
    arguments: Values,
    lanes: int,
    in_bytes: bool = False,
) -> ir.Value:
    base = arguments[0]
    if not isinstance(memory, types.CPointer):
        base = context.make_array(memory)(context, builder, base).data
    if in_bytes:
        base = builder.bitcast(base, ir.IntType(8).as_pointer())
    # The move costs nothing, and hides from LLVM that the index is widened again. Otherwise it would do all the
    # arithmetic before it in 64 bits, with five times the instructions.
    index = builder.asm(ir.FunctionType(I32, [I32]), "mov.b32 $0, $1;", "=r,r", [arguments[1]], side_effect=False)
    element = builder.gep(base, [builder.zext(index, ir.IntType(64))], inbounds=True)
    return builder.bitcast(element, ir.VectorType(context.get_value_type(memory.dtype), lanes).as_pointer())


def _as_tuple(context: BaseContext, builder: ir.IRBuilder, result: types.UniTuple, vector: ir.Value) -> ir.Value:
    return context.make_tuple(builder, result, [builder.extract_element(vector, I32(k)) for k in range(len(result))])


def _load(memory: types.Type, lanes: int) -> Generated:
    result = types.UniTuple(memory.dtype, lanes)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        address = _vector_address(context, builder, memory, arguments, lanes)
        return _as_tuple(context, builder, result, builder.load(address, align=4 * lanes))

    return result(memory, types.uint32), generate


def load2(memory: Pointer[T], index: int) -> tuple[T, T]:
    """Two 32-bit elements in one access. `index` is even."""
    assert index % 2 == 0
    return memory[index], memory[index + 1]


@_compiled_as(load2)
def _load2(_: object, memory: types.Type, index: types.Type) -> Generated:
    return _load(memory, 2)


def load4(memory: Pointer[T], index: int) -> Four[T]:
    """Four 32-bit elements in one access. `index` is a multiple of 4."""
    assert index % 4 == 0
    return load2(memory, index) + load2(memory, index + 2)


@_compiled_as(load4)
def _load4(_: object, memory: types.Type, index: types.Type) -> Generated:
    return _load(memory, 4)


def load4_shared_row(memory: Pointer[T], rows: int, strides: int, offset: int) -> Four[T]:
    """Four elements of a shared array, from the byte `offset` plus the dot product of two words of four uint8.

    With a row's length in one byte of `strides`, a single dp4a picks a row's number and makes it an address.
    """
    offset = int(offset) + sum(map(int.__mul__, _parts(rows, np.uint8), _parts(strides, np.uint8)))
    assert offset % 4 == 0
    return load4(memory, offset // 4)


@_compiled_as(load4_shared_row)
def _load4_shared_row(
    _: object, memory: types.Type, rows: types.Type, strides: types.Type, offset: types.Type
) -> Generated:
    result = types.UniTuple(memory.dtype, 4)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        pointer = ir.VectorType(context.get_value_type(memory.dtype), 4).as_pointer(SHARED_SPACE)
        array = builder.addrspacecast(context.make_array(memory)(context, builder, arguments[0]).data, pointer)
        operands = *arguments[1:3], builder.add(builder.ptrtoint(array, I32), arguments[3])
        address = builder.asm(
            ir.FunctionType(I32, [I32] * 3), "dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", operands, False
        )
        return _as_tuple(context, builder, result, builder.load(builder.inttoptr(address, pointer), align=16))

    return result(memory, types.uint32, types.uint32, types.uint32), generate


def load1_at_byte(memory: Pointer[T], offset: int) -> T:
    """One 32-bit element, where the caller can scale the index for free."""
    assert offset % 4 == 0
    return memory[offset // 4]


@_compiled_as(load1_at_byte)
def _load1_at_byte(_: object, memory: types.Type, offset: types.Type) -> Generated:
    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        address = _vector_address(context, builder, memory, arguments, 1, in_bytes=True)
        return builder.extract_element(builder.load(address, align=4), I32(0))

    return memory.dtype(memory, types.uint32), generate


def store(memory: Pointer[T], index: int, values: tuple[T, ...]) -> None:
    """Two or four 32-bit elements in one access. `index` is a multiple of their number."""
    assert index % len(values) == 0
    for offset, value in enumerate(values):
        memory[index + offset] = value


@_compiled_as(store)
def _store(_: object, memory: types.Type, index: types.Type, values: types.Type) -> Generated:
    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> None:
        vector = ir.VectorType(context.get_value_type(memory.dtype), len(values))(ir.Undefined)
        for k, given in enumerate(values):
            value = context.cast(builder, builder.extract_value(arguments[2], k), given, memory.dtype)
            vector = builder.insert_element(vector, value, I32(k))
        builder.store(vector, _vector_address(context, builder, memory, arguments, len(values)), align=4 * len(values))

    return types.void(memory, types.uint32, values), generate


_atomics = threading.Lock()


def fetch_and_add(memory: Pointer[int], index: int, amount: int) -> int:
    """An atomic integer addition in global memory, which numba.cuda has only for arrays. Returns the old value."""
    with _atomics:
        memory[index] = (old := memory[index]) + amount
    return old


def raise_to(memory: Pointer[int], index: int, least: int) -> int:
    """An atomic maximum of uint32, likewise. The bits of positive floats are in the order of their values."""
    with _atomics:
        memory[index] = max(old := memory[index], least)
    return old


def _atomic(operation: str) -> Callable[..., Generated]:
    def definition(_: object, memory: types.Type, index: types.Type, operand: types.Type) -> Generated:
        def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
            address = _vector_address(context, builder, memory, arguments, 1)
            address = builder.bitcast(address, arguments[2].type.as_pointer())
            return builder.atomic_rmw(operation, address, arguments[2], "monotonic")

        return memory.dtype(memory, types.uint32, memory.dtype), generate

    return definition


_compiled_as(fetch_and_add)(_atomic("add"))
_compiled_as(raise_to)(_atomic("umax"))


def _parts(word: int, dtype: DTypeLike) -> list[int]:
    return np.array([int(word) & 0xFFFFFFFF], np.uint32).view(dtype).tolist()


def _dot4(shorts: list[int], weights: int, total: int) -> int:
    return i32(int(total) + sum(a * b for a, b in zip(shorts, _parts(weights, np.int8), strict=True)))


@_in_ptx(DP2A_TWICE.format("u32"), S32(U32, U32, U32, S32))
def dot4_unsigned(low: int, high: int, weights: int, total: int) -> int:
    """`total` plus the dot product of four uint16, in two words, and four int8."""
    return _dot4(_parts(low, np.uint16) + _parts(high, np.uint16), weights, total)


@_in_ptx(DP2A_TWICE.format("s32"), S32(U32, U32, U32, S32))
def dot4_signed(low: int, high: int, weights: int, total: int) -> int:
    """`total` plus the dot product of four int16, in two words, and four int8."""
    return _dot4(_parts(low, np.int16) + _parts(high, np.int16), weights, total)


@_in_ptx("dp2a.lo.u32.u32 $0, $1, 256, $2;", U32(U32, U32))
def add_high_half(word: int, total: int) -> int:
    """total + (word >> 16), as a dot product."""
    return u32(int(total) + (int(word) >> 16))


@_in_ptx("prmt.b32 $0, $1, $2, $3;", U32(U32, U32, U32))
def pick_bytes(low: int, high: int, selector: int) -> int:
    """A word of four of the eight bytes of `low` and `high`, chosen by the selector's hex digits."""
    available = _parts(low, np.uint8) + _parts(high, np.uint8)
    return u32(sum(available[selector >> 4 * k & 7] << 8 * k for k in range(4)))


@_in_ptx("mul.rn.f32 $0, $1, $2;", F32(F32, F32))
def multiply_rounded(a: float, b: float) -> float:
    """A float32 product that is never fused with a later addition."""
    return f32(a) * f32(b)


@_in_ptx("mov.b32 $0, $1;", U32(F32))
def float_bits(value: float) -> int:
    return u32(np.float32(value).view(np.uint32))


@_in_ptx("mov.b32 $0, $1;", F32(U32))
def bits_float(word: int) -> float:
    return f32(np.uint32(word).view(np.float32))


@_in_ptx("fma.rn.ftz.f32 $0, $1, $2, $3;", F32(F32, F32, F32))
def multiply_add(a: float, b: float, c: float) -> float:
    """a * b + c in float32, always fused."""
    return f32(float(a) * float(b) + float(c))


@_in_ptx("sqrt.approx.ftz.f32 $0, $1;", F32(F32))
def square_root(a: float) -> float:
    """Within a unit or two in the last place."""
    return np.sqrt(f32(a))


@_in_ptx("rcp.approx.ftz.f32 $0, $1;", F32(F32))
def reciprocal(a: float) -> float:
    """Within a unit in the last place."""
    return 1 / f32(a)


@_in_ptx("{ .reg .b16 lo, hi; cvt.rn.f16.f32 lo, $1; cvt.rn.f16.f32 hi, $2; mov.b32 $0, {lo, hi}; }", U32(F32, F32))
def pack_float16s(low: float, high: float) -> int:
    """Two float32, rounded to the nearest float16, in one word."""
    return np.array([low, high], np.float16).view(np.uint32)[0]


@_in_ptx("add.rn.f16x2 $0, $1, $2;", U32(U32, U32))
def add_float16s(a: int, b: int) -> int:
    """Adds two words of two float16 each."""
    return pack_float16s(*np.add(_parts(a, np.float16), _parts(b, np.float16)))


@_in_ptx("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $1; cvt.f32.f16 $0, lo; }", F32(U32))
def low_float16(word: int) -> float:
    return f32(_parts(word, np.float16)[0])


@_in_ptx("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $1; cvt.f32.f16 $0, hi; }", F32(U32))
def high_float16(word: int) -> float:
    return f32(_parts(word, np.float16)[1])


@_in_ptx("{ .reg .b32 reversed; brev.b32 reversed, $1; clz.b32 $0, reversed; }", U32(U32))
def lowest_bit(word: int) -> int:
    """The index of the lowest set bit of a word that is not 0."""
    return u32((int(word) & -int(word)).bit_length() - 1)


_mailboxes: defaultdict[tuple[int, int], SimpleQueue[object]] = defaultdict(SimpleQueue)


def shuffle_xor(value: T, distance: int) -> T:
    """The int32 or float32 `value` of the lane whose number differs by `distance`. The whole warp must call it."""
    lane = threading.current_thread().threadIdx.x  # type: ignore[attr-defined]
    _mailboxes[lane, lane ^ distance].put(value)
    return cast(T, _mailboxes[lane ^ distance, lane].get(timeout=60))


@_compiled_as(shuffle_xor)
def _shuffle_xor(_: object, value: types.Type, distance: types.Type) -> Generated:
    return _instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", value(value, types.uint32))
