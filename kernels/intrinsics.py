"""What the CUDA kernels need beyond numba.cuda: wide accesses and a few PTX instructions.

Each is written twice. The Python function says what it does, and is what the simulator runs. The function
after it generates the code that the compiler uses in its place.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic, overload

I32 = ir.IntType(32)
SHARED_SPACE = 3


def _compiled_as(twin: Callable[..., Any]) -> Callable[[Any], None]:
    """Compiles calls of `twin` with the decorated intrinsic."""

    def register(definition: Any) -> None:
        generated = intrinsic(definition)
        overload(twin, strict=False, jit_options={"forceinline": True})(lambda *_: lambda *args: generated(*args))

    return register


def _instruction(text: str, signature: Any) -> tuple[Any, Any]:
    """One PTX instruction on 32-bit registers, the first of which is the result."""
    constraints = "=" + ",".join("f" if t == types.float32 else "r" for t in (signature.return_type, *signature.args))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        prototype = ir.FunctionType(context.get_value_type(signature.return_type), [a.type for a in arguments])
        return builder.asm(prototype, text, constraints, arguments, side_effect=text.startswith("shfl"))

    return signature, generate


def _vector_address(context: Any, builder: Any, memory: Any, arguments: Any, lanes: int, in_bytes: bool = False) -> Any:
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


def _as_tuple(context: Any, builder: Any, result: Any, vector: Any) -> Any:
    return context.make_tuple(builder, result, [builder.extract_element(vector, I32(k)) for k in range(len(result))])


def _load(memory: Any, lanes: int) -> tuple[Any, Any]:
    result = types.UniTuple(memory.dtype, lanes)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address = _vector_address(context, builder, memory, arguments, lanes)
        return _as_tuple(context, builder, result, builder.load(address, align=4 * lanes))

    return result(memory, types.uint32), generate


def load2(memory: Any, index: Any) -> Any:
    """Two 32-bit elements in one access. `index` is even."""
    assert index % 2 == 0
    return memory[index], memory[index + 1]


@_compiled_as(load2)
def _load2(_: Any, memory: Any, index: Any) -> Any:
    return _load(memory, 2)


def load4(memory: Any, index: Any) -> Any:
    """Four 32-bit elements in one access. `index` is a multiple of 4."""
    assert index % 4 == 0
    return load2(memory, index) + load2(memory, index + 2)


@_compiled_as(load4)
def _load4(_: Any, memory: Any, index: Any) -> Any:
    return _load(memory, 4)


def load4_shared_row(memory: Any, rows: Any, strides: Any, offset: Any) -> Any:
    """Four elements of a shared array, from the byte `offset` plus the dot product of two words of four uint8.

    With a row's length in one byte of `strides`, a single dp4a picks a row's number and makes it an address.
    """
    offset = int(offset) + sum(map(int.__mul__, _parts(rows, np.uint8), _parts(strides, np.uint8)))
    assert offset % 4 == 0
    return load4(memory, offset // 4)


@_compiled_as(load4_shared_row)
def _load4_shared_row(_: Any, memory: Any, rows: Any, strides: Any, offset: Any) -> Any:
    result = types.UniTuple(memory.dtype, 4)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = ir.VectorType(context.get_value_type(memory.dtype), 4).as_pointer(SHARED_SPACE)
        array = builder.addrspacecast(context.make_array(memory)(context, builder, arguments[0]).data, pointer)
        operands = *arguments[1:3], builder.add(builder.ptrtoint(array, I32), arguments[3])
        address = builder.asm(
            ir.FunctionType(I32, [I32] * 3), "dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", operands, False
        )
        return _as_tuple(context, builder, result, builder.load(builder.inttoptr(address, pointer), align=16))

    return result(memory, types.uint32, types.uint32, types.uint32), generate


def load1_at_byte(memory: Any, offset: Any) -> Any:
    """One 32-bit element, where the caller can scale the index for free."""
    assert offset % 4 == 0
    return memory[offset // 4]


@_compiled_as(load1_at_byte)
def _load1_at_byte(_: Any, memory: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address = _vector_address(context, builder, memory, arguments, 1, in_bytes=True)
        return builder.extract_element(builder.load(address, align=4), I32(0))

    return memory.dtype(memory, types.uint32), generate


def store(memory: Any, index: Any, values: Any) -> None:
    """Two or four 32-bit elements in one access. `index` is a multiple of their number."""
    assert index % len(values) == 0
    for offset, value in enumerate(values):
        memory[index + offset] = value


@_compiled_as(store)
def _store(_: Any, memory: Any, index: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_value_type(memory.dtype), len(values))(ir.Undefined)
        for k, given in enumerate(values):
            value = context.cast(builder, builder.extract_value(arguments[2], k), given, memory.dtype)
            vector = builder.insert_element(vector, value, I32(k))
        builder.store(vector, _vector_address(context, builder, memory, arguments, len(values)), align=4 * len(values))

    return types.void(memory, types.uint32, values), generate


def _parts(word: Any, dtype: Any) -> list[int]:
    return np.array([int(word) & 0xFFFFFFFF], np.uint32).view(dtype).tolist()


def _dot4(halves: list[int], weights: Any, total: Any) -> Any:
    return np.int32(int(total) + sum(a * b for a, b in zip(halves, _parts(weights, np.int8), strict=True)))


def _two_dp2a(kind: str) -> tuple[Any, Any]:
    text = f"{{ .reg .s32 low; dp2a.lo.{kind}.s32 low, $1, $3, $4; dp2a.hi.{kind}.s32 $0, $2, $3, low; }}"
    return _instruction(text, types.int32(types.uint32, types.uint32, types.uint32, types.int32))


def dot4_unsigned(low: Any, high: Any, weights: Any, total: Any) -> Any:
    """`total` plus the dot product of four uint16, in two words, and four int8."""
    return _dot4(_parts(low, np.uint16) + _parts(high, np.uint16), weights, total)


@_compiled_as(dot4_unsigned)
def _dot4_unsigned(_: Any, low: Any, high: Any, weights: Any, total: Any) -> Any:
    return _two_dp2a("u32")


def dot4_signed(low: Any, high: Any, weights: Any, total: Any) -> Any:
    """`total` plus the dot product of four int16, in two words, and four int8."""
    return _dot4(_parts(low, np.int16) + _parts(high, np.int16), weights, total)


@_compiled_as(dot4_signed)
def _dot4_signed(_: Any, low: Any, high: Any, weights: Any, total: Any) -> Any:
    return _two_dp2a("s32")


def add_high_half(word: Any, total: Any) -> Any:
    """total + (word >> 16), as a dot product."""
    return np.uint32(int(total) + (int(word) >> 16))


@_compiled_as(add_high_half)
def _add_high_half(_: Any, word: Any, total: Any) -> Any:
    return _instruction("dp2a.lo.u32.u32 $0, $1, 256, $2;", types.uint32(types.uint32, types.uint32))


def pick_bytes(low: Any, high: Any, selector: int) -> Any:
    """A word of four of the eight bytes of `low` and `high`, chosen by the selector's hex digits."""
    available = _parts(low, np.uint8) + _parts(high, np.uint8)
    return np.uint32(sum(available[selector >> 4 * k & 7] << 8 * k for k in range(4)))


@_compiled_as(pick_bytes)
def _pick_bytes(_: Any, low: Any, high: Any, selector: Any) -> Any:
    return _instruction("prmt.b32 $0, $1, $2, $3;", types.uint32(types.uint32, types.uint32, types.uint32))


def multiply_rounded(a: Any, b: Any) -> Any:
    """A float32 product that is never fused with a later addition."""
    return np.float32(a) * np.float32(b)


@_compiled_as(multiply_rounded)
def _multiply_rounded(_: Any, a: Any, b: Any) -> Any:
    return _instruction("mul.rn.f32 $0, $1, $2;", types.float32(types.float32, types.float32))


def float_bits(value: Any) -> Any:
    return np.float32(value).view(np.uint32)


@_compiled_as(float_bits)
def _float_bits(_: Any, value: Any) -> Any:
    return _instruction("mov.b32 $0, $1;", types.uint32(types.float32))


def bits_float(word: Any) -> Any:
    return np.uint32(word).view(np.float32)


@_compiled_as(bits_float)
def _bits_float(_: Any, word: Any) -> Any:
    return _instruction("mov.b32 $0, $1;", types.float32(types.uint32))


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """a * b + c in float32, always fused."""
    return np.float32(float(a) * float(b) + float(c))


@_compiled_as(multiply_add)
def _multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _instruction("fma.rn.ftz.f32 $0, $1, $2, $3;", types.float32(types.float32, types.float32, types.float32))


def square_root(a: Any) -> Any:
    """Within a unit or two in the last place."""
    return np.sqrt(np.float32(a))


@_compiled_as(square_root)
def _square_root(_: Any, a: Any) -> Any:
    return _instruction("sqrt.approx.ftz.f32 $0, $1;", types.float32(types.float32))


def reciprocal(a: Any) -> Any:
    """Within a unit in the last place."""
    return 1 / np.float32(a)


@_compiled_as(reciprocal)
def _reciprocal(_: Any, a: Any) -> Any:
    return _instruction("rcp.approx.ftz.f32 $0, $1;", types.float32(types.float32))


def pack_float16s(low: Any, high: Any) -> Any:
    """Two float32, rounded to the nearest float16, in one word."""
    return np.array([low, high], np.float16).view(np.uint32)[0]


@_compiled_as(pack_float16s)
def _pack_float16s(_: Any, low: Any, high: Any) -> Any:
    text = "{ .reg .b16 lo, hi; cvt.rn.f16.f32 lo, $1; cvt.rn.f16.f32 hi, $2; mov.b32 $0, {lo, hi}; }"
    return _instruction(text, types.uint32(types.float32, types.float32))


def add_float16s(a: Any, b: Any) -> Any:
    """Adds two words of two float16 each."""
    return pack_float16s(*np.add(_parts(a, np.float16), _parts(b, np.float16)))


@_compiled_as(add_float16s)
def _add_float16s(_: Any, a: Any, b: Any) -> Any:
    return _instruction("add.rn.f16x2 $0, $1, $2;", types.uint32(types.uint32, types.uint32))


def _widening(name: str) -> tuple[Any, Any]:
    text = f"{{ .reg .b16 lo, hi; mov.b32 {{lo, hi}}, $1; cvt.f32.f16 $0, {name}; }}"
    return _instruction(text, types.float32(types.uint32))


def low_float16(word: Any) -> Any:
    return np.float32(_parts(word, np.float16)[0])


@_compiled_as(low_float16)
def _low_float16(_: Any, word: Any) -> Any:
    return _widening("lo")


def high_float16(word: Any) -> Any:
    return np.float32(_parts(word, np.float16)[1])


@_compiled_as(high_float16)
def _high_float16(_: Any, word: Any) -> Any:
    return _widening("hi")


def lowest_bit(word: Any) -> Any:
    """The index of the lowest set bit of a word that is not 0."""
    return np.uint32((int(word) & -int(word)).bit_length() - 1)


@_compiled_as(lowest_bit)
def _lowest_bit(_: Any, word: Any) -> Any:
    text = "{ .reg .b32 reversed; brev.b32 reversed, $1; clz.b32 $0, reversed; }"
    return _instruction(text, types.uint32(types.uint32))


_mailboxes: defaultdict[tuple[int, int], SimpleQueue[Any]] = defaultdict(SimpleQueue)


def shuffle_xor(value: Any, distance: int) -> Any:
    """The int32 or float32 `value` of the lane whose number differs by `distance`. The whole warp must call it."""
    lane = threading.current_thread().threadIdx.x  # type: ignore[attr-defined]
    _mailboxes[lane, lane ^ distance].put(value)
    return _mailboxes[lane ^ distance, lane].get(timeout=60)


@_compiled_as(shuffle_xor)
def _shuffle_xor(_: Any, value: Any, distance: Any) -> Any:
    return _instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", value(value, types.uint32))
