"""Fixed-width vectors for numba. LLVM maps them to whatever SIMD registers the machine has.

Operators work lane by lane. A scalar operand is converted to the vector's element type, so nothing widens.
A `dtype` argument is a NumPy scalar type, or a vector or memory whose element type is meant.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Vec: TypeAlias = Any  # a Vector; it exists only in compiled code
Memory: TypeAlias = Any  # a flat array, or a pointer from `scratch`
Values: TypeAlias = Sequence[ir.Value]
Generated: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]  # a call's types, and what emits its code

I32 = ir.IntType(32)
FEATURES = (config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")
HAS_AVX512 = "+avx512f" in FEATURES
HAS_FLOAT16 = "+f16c" in FEATURES or binding.get_process_triple().startswith(("aarch64", "arm64"))

primitive = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, types.Float)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _as_vector(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, given: types.Type, vector: Vector
) -> ir.Value:
    if isinstance(given, Vector):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, vector.dtype), I32(0))
    return _shuffle(builder, first, empty, [0] * vector.lanes)


def address_of(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
    """The element that the first two arguments, a Memory and an index, refer to."""
    memory, base = signature.args[0], arguments[0]
    if isinstance(memory, types.Array):
        base = context.make_array(memory)(context, builder, base).data
    return builder.gep(base, [context.cast(builder, arguments[1], signature.args[1], types.intp)])


def _call(builder: ir.IRBuilder, name: str, *operands: ir.Value) -> ir.Value:
    vector = operands[0].type
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    prototype = ir.FunctionType(vector, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, f"{name}.{suffix}"), operands)


def _lanewise(
    function: Callable[..., object], arity: int, emit: Callable[..., ir.Value], compares: bool = False
) -> None:
    """Teaches numba `function` on vectors. `emit(builder, vector type, *operands)` generates the code."""

    def result(*operands: types.Type) -> Vector | None:
        vectors = {operand for operand in operands if isinstance(operand, Vector)}
        if len(vectors) != 1:
            return None
        vector = vectors.pop()
        return Vector(types.boolean, vector.lanes) if compares else vector

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        vector = next(given for given in signature.args if isinstance(given, Vector))
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, vector, *(_as_vector(context, builder, *pair, vector) for pair in pairs))

    typers = {1: lambda a: result(a), 2: lambda a, b: result(a, b), 3: lambda a, b, c: result(a, b, c)}
    type_callable(function)(lambda context: typers[arity])
    for scalars in range(2**arity - 1):
        lower_builtin(function, *(types.Number if scalars >> k & 1 else Vector for k in range(arity)))(lower)


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., ir.Value]:
    return lambda builder, vector, a, b: getattr(builder, on_floats if vector.is_float else on_integers)(a, b)


def _comparison(relation: str) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, vector: Vector, a: ir.Value, b: ir.Value) -> ir.Value:
        if vector.is_float:
            return builder.fcmp_ordered(relation, a, b)
        return (builder.icmp_signed if vector.dtype.signed else builder.icmp_unsigned)(relation, a, b)

    return emit


def _function(name: str, arity: int, emit: Callable[..., ir.Value]) -> Callable[..., Vec]:
    def stand_in(*_: Vec) -> Vec:
        raise TypeError(f"{name} exists only in compiled code")

    stand_in.__name__ = stand_in.__qualname__ = name
    _lanewise(stand_in, arity, emit)
    return stand_in


def _dot_pairs(builder: ir.IRBuilder, vector: Vector, a: ir.Value, b: ir.Value) -> ir.Value:
    """The dot product of the two int16 in each int32 lane. LLVM turns exactly this into vpmaddwd, or into vpdpwssd."""
    shorts, words = (ir.VectorType(ir.IntType(bits), 2 * vector.lanes) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(operand, shorts), words) for operand in (a, b)))
    return builder.add(*(_shuffle(builder, products, products, list(range(k, words.count, 2))) for k in (0, 1)))


def _fma(builder: ir.IRBuilder, vector: Vector, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return _call(builder, "llvm.fmuladd", a, b, c) if vector.is_float else builder.add(builder.mul(a, b), c)


def _larger(builder: ir.IRBuilder, vector: Vector, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(_comparison(">")(builder, vector, a, b), a, b)


def _smaller(builder: ir.IRBuilder, vector: Vector, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(_comparison("<")(builder, vector, a, b), a, b)


def _clamp(builder: ir.IRBuilder, vector: Vector, value: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    return _smaller(builder, vector, _larger(builder, vector, value, low), high)


_lanewise(operator.add, 2, _arithmetic("fadd", "add"))
_lanewise(operator.iadd, 2, _arithmetic("fadd", "add"))
_lanewise(operator.sub, 2, _arithmetic("fsub", "sub"))
_lanewise(operator.mul, 2, _arithmetic("fmul", "mul"))
_lanewise(operator.truediv, 2, lambda builder, _, a, b: builder.fdiv(a, b))
_lanewise(operator.rshift, 2, lambda builder, of, a, b: builder.ashr(a, b) if of.dtype.signed else builder.lshr(a, b))
_lanewise(operator.and_, 2, lambda builder, _, a, b: builder.and_(a, b))
_lanewise(operator.lshift, 2, lambda builder, _, a, b: builder.shl(a, b))
_lanewise(operator.or_, 2, lambda builder, _, a, b: builder.or_(a, b))
_lanewise(operator.xor, 2, lambda builder, _, a, b: builder.xor(a, b))
_lanewise(operator.lt, 2, _comparison("<"), compares=True)
_lanewise(operator.gt, 2, _comparison(">"), compares=True)
clamp = _function("clamp", 3, _clamp)
larger = _function("larger", 2, _larger)
smaller = _function("smaller", 2, _smaller)
dot_pairs = _function("dot_pairs", 2, _dot_pairs)
fma = _function("fma", 3, _fma)  # fused where the machine can
sqrt = _function("sqrt", 1, lambda builder, _, a: _call(builder, "llvm.sqrt", a))
magnitude = _function("magnitude", 1, lambda builder, _, a: _call(builder, "llvm.fabs", a))
copysign = _function("copysign", 2, lambda builder, _, a, b: _call(builder, "llvm.copysign", a, b))


@primitive
def where(_: object, mask: types.Type, chosen: types.Type, otherwise: types.Type) -> Generated:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        fallback = _as_vector(context, builder, arguments[2], otherwise, chosen)
        return builder.select(arguments[0], arguments[1], fallback)

    return chosen(mask, chosen, otherwise), generate


@primitive
def zeroed(_: object, mask: types.Type, vector: types.Type) -> Generated:
    def generate(_: object, builder: ir.IRBuilder, __: object, arguments: Values) -> ir.Value:
        return builder.select(arguments[0], arguments[1].type(None), arguments[1])

    return vector(mask, vector), generate


@primitive
def zeros(_: object, dtype: types.Type, lanes: types.Type) -> Generated:
    vector = Vector(dtype.dtype, lanes.literal_value)
    return vector(dtype, lanes), lambda context, *_: context.get_value_type(vector)(None)


@primitive
def spread(_: object, value: types.Type, lanes: types.Type) -> Generated:
    wide = Vector(types.unliteral(value), lanes.literal_value)
    return wide(value, lanes), lambda context, builder, _, given: _as_vector(context, builder, given[0], value, wide)


@primitive
def load(_: object, memory: types.Type, index: types.Type, lanes: types.Type) -> Generated:
    vector = Vector(memory.dtype, lanes.literal_value)

    def generate(context: BaseContext, builder: ir.IRBuilder, *call: Signature | Values) -> ir.Value:
        address = builder.bitcast(address_of(context, builder, *call), context.get_value_type(vector).as_pointer())
        return builder.load(address, align=1)

    return vector(memory, index, lanes), generate


@primitive
def store(_: object, memory: types.Type, index: types.Type, vector: Vector) -> Generated | None:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        address = address_of(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=1)

    return (types.void(memory, index, vector), generate) if vector.dtype == memory.dtype else None


@primitive
def store_past_cache(_: object, memory: types.Type, index: types.Type, vector: Vector) -> Generated | None:
    """Spares the read of a line that is overwritten whole and not needed soon. It is aligned to its size."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        address = address_of(context, builder, signature, arguments)
        # Without the fence, LLVM merges a narrowing into the store, and drops the hint.
        floats = ir.VectorType(ir.FloatType(), vector.lanes * vector.dtype.bitwidth // 32)
        fenced = _call(builder, "llvm.arithmetic.fence", builder.bitcast(arguments[2], floats))
        stored = builder.store(fenced, builder.bitcast(address, floats.as_pointer()), align=min(4 * floats.count, 64))
        stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return (types.void(memory, index, vector), generate) if vector.dtype == memory.dtype else None


@primitive
def peek(_: object, memory: types.Type, index: types.Type) -> Generated:
    """memory[index], without the test for a negative index. Integers come as int64, which mixes safely."""
    result = types.int64 if isinstance(memory.dtype, types.Integer) else memory.dtype

    def generate(context: BaseContext, builder: ir.IRBuilder, *call: Signature | Values) -> ir.Value:
        return context.cast(builder, builder.load(address_of(context, builder, *call)), memory.dtype, result)

    return result(memory, index), generate


@primitive
def advance(_: object, memory: types.Type, index: types.Type) -> Generated:
    """A pointer to memory[index]."""
    return types.CPointer(memory.dtype)(memory, index), address_of


@primitive
def as_bytes(_: object, pointer: types.Type) -> Generated:
    result = types.CPointer(types.uint8)
    return result(pointer), lambda context, builder, _, given: builder.bitcast(given[0], context.get_value_type(result))


@primitive
def prefetch(_: object, memory: types.Type, index: types.Type) -> Generated:
    """Asks for a cache line. The index may lie outside the memory."""

    def generate(context: BaseContext, builder: ir.IRBuilder, *call: Signature | Values) -> None:
        address = builder.bitcast(address_of(context, builder, *call), cgutils.voidptr_t)
        prototype = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, [address, I32(0), I32(2), I32(1)])  # read, keep in L2, data

    return types.void(memory, index), generate


@primitive
def touch(_: object, memory: types.Type, index: types.Type) -> Generated:
    """Reads an element for the sake of its cache line. A core may drop a prefetch, but not this."""

    def generate(context: BaseContext, builder: ir.IRBuilder, *call: Signature | Values) -> None:
        builder.load_atomic(address_of(context, builder, *call), "monotonic", align=memory.dtype.bitwidth // 8)

    return types.void(memory, index), generate


@primitive
def scratch(_: object, dtype: types.Type, count: types.Type) -> Generated:
    """Uninitialised memory on the caller's stack, aligned to a cache line."""

    def generate(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
        memory = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), size=count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(dtype.dtype)(dtype, count), generate


@primitive
def convert(_: object, vector: Vector, dtype: types.Type) -> Generated:
    """Converts each lane as C would: floats are truncated, and narrowed integers wrap."""
    source, target = vector.dtype, dtype.dtype
    result = Vector(target, vector.lanes)
    if source == target:
        instruction = "bitcast"
    elif vector.is_float:
        instruction = "fptosi"
    elif result.is_float:
        instruction = "sitofp" if source.signed else "uitofp"
    elif target.bitwidth < source.bitwidth:
        instruction = "trunc"
    else:
        instruction = "sext" if source.signed else "zext"

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        return getattr(builder, instruction)(arguments[0], context.get_value_type(result))

    return result(vector, dtype), generate


@primitive
def reinterpret(_: object, vector: Vector, dtype: types.Type) -> Generated:
    """The same bits as lanes of another type."""
    result = Vector(dtype.dtype, vector.lanes * vector.dtype.bitwidth // dtype.dtype.bitwidth)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(vector, dtype), generate


@primitive
def to_float16(_: object, vector: Vector) -> Generated:
    """The bits of the nearest float16, as uint16."""
    result, halves = Vector(types.uint16, vector.lanes), ir.VectorType(ir.HalfType(), vector.lanes)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        return builder.bitcast(builder.fptrunc(arguments[0], halves), context.get_value_type(result))

    return result(vector), generate


@primitive
def from_float16(_: object, bits: Vector) -> Generated:
    result, halves = Vector(types.float32, bits.lanes), ir.VectorType(ir.HalfType(), bits.lanes)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        return builder.fpext(builder.bitcast(arguments[0], halves), context.get_value_type(result))

    return result(bits), generate


@primitive
def interleave(_: object, even: Vector, odd: Vector) -> Generated:
    """even[0], odd[0], even[1], odd[1] and so on."""
    chosen = [lane + side * even.lanes for lane in range(even.lanes) for side in range(2)]
    signature = Vector(even.dtype, len(chosen))(even, even)
    return signature, lambda _, builder, __, arguments: _shuffle(builder, arguments[0], arguments[1], chosen)


@primitive
def rounded(_: object, vector: Vector) -> Generated:
    """Floats of magnitude below 2**22 as the nearest int32. Adding 1.5 * 2**23 leaves that in the low bits."""
    result = Vector(types.int32, vector.lanes)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        integers, shift = context.get_value_type(result), arguments[0].type([1.5 * 2**23] * vector.lanes)
        return builder.sub(*(builder.bitcast(v, integers) for v in (builder.fadd(arguments[0], shift), shift)))

    return result(vector), generate


@primitive
def repeat(_: object, vector: Vector, times: types.Type) -> Generated:
    """The whole vector, `times` times over."""
    chosen = list(range(vector.lanes)) * times.literal_value
    signature = Vector(vector.dtype, len(chosen))(vector, times)
    return signature, lambda _, builder, __, arguments: _shuffle(builder, arguments[0], arguments[0], chosen)


@primitive
def broadcast_each(
    _: object, memory: types.Type, index: types.Type, stride: types.Type, count: types.Type, lanes: types.Type
) -> Generated:
    """`count` elements (a power of two), `stride` apart, each of them filling `lanes` lanes."""
    piece = Vector(memory.dtype, lanes.literal_value)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        address = address_of(context, builder, signature, arguments)
        pieces = []
        for _ in range(count.literal_value):
            pieces.append(_as_vector(context, builder, builder.load(address), memory.dtype, piece))
            address = builder.gep(address, [arguments[2]])
        while len(pieces) > 1:
            both = list(range(2 * pieces[0].type.count))
            pieces = [_shuffle(builder, a, b, both) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
        return pieces[0]

    result = Vector(memory.dtype, count.literal_value * piece.lanes)
    return result(memory, index, stride, count, lanes), generate


def _reduction(vector: Vector, combine: Callable[..., ir.Value]) -> Generated:
    """Combines the lanes (a power of two) as a fixed tree."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        value = arguments[0]
        while (half := value.type.count // 2) > 0:
            pair_inputs = (_shuffle(builder, value, value, list(range(k, k + half))) for k in (0, half))
            value = combine(builder, vector, *pair_inputs)
        return builder.extract_element(value, I32(0))

    return vector.dtype(vector), generate


@primitive
def total(_: object, vector: Vector) -> Generated:
    return _reduction(vector, _arithmetic("fadd", "add"))


@primitive
def largest(_: object, vector: Vector) -> Generated:
    return _reduction(vector, _larger)


@intrinsic
def lowest_bit(_: object, word: types.Type) -> Generated:
    """The index of the lowest set bit; 64 if there is none."""
    zero_is_undefined = ir.IntType(1)(0)
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], zero_is_undefined)


@intrinsic
def popcount(_: object, word: types.Type) -> Generated:
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])
