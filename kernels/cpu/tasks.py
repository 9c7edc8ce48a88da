"""How a CPU kernel shares its work.

Every thread of a launch calls the kernel once, with the same `tasks`: two int64, the next task's number and the
number of tasks. Threads claim tasks as they go, so one that is held up by the loader delays nobody.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import ParamSpec, cast

from llvmlite import ir
from numba import njit, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.dispatcher import Dispatcher
from numba.core.imputils import RefType, _IternextResult, iternext_impl
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from kernels.cpu.simd import Generated, Values

kernel = njit(nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)

I32, I64 = ir.IntType(32), ir.IntType(64)
Choices = ParamSpec("Choices")


def kernel_factory(make: Callable[Choices, Dispatcher]) -> Callable[Choices, Dispatcher]:
    """For a kernel that has plain values compiled in. They become part of its name, and so of its cache file's."""

    def made_for(*choices: Choices.args, **named: Choices.kwargs) -> Dispatcher:
        made = make(*choices, **named)
        made.py_func.__qualname__ += "_" + hashlib.sha256(repr((choices, named)).encode()).hexdigest()[:16]
        return made

    return cast(Callable[Choices, Dispatcher], functools.cache(made_for))


class Claims(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


@register_model(Claims)
class ClaimsModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, claims: Claims) -> None:
        super().__init__(manager, claims, I64.as_pointer())


@intrinsic
def claimed(_: object, tasks: types.Type) -> Generated:
    """Iterates over the tasks that this thread gets."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        return context.make_array(tasks)(context, builder, arguments[0]).data

    return Claims()(tasks), generate


@intrinsic
def count_arrival(_: object, counters: types.Type, index: types.Type) -> Generated:
    """Adds 1 to an int32 and returns it. The caller then sees all that the earlier callers wrote before their calls."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Values) -> ir.Value:
        counter = builder.gep(context.make_array(counters)(context, builder, arguments[0]).data, [arguments[1]])
        return builder.add(builder.atomic_rmw("add", counter, I32(1), "acq_rel"), I32(1))

    return types.int32(counters, types.intp), generate


@lower_builtin("iternext", Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim_next(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values, result: _IternextResult
) -> None:
    task = builder.atomic_rmw("add", arguments[0], I64(1), "monotonic")
    result.set_valid(builder.icmp_signed("<", task, builder.load(builder.gep(arguments[0], [I64(1)]))))
    result.yield_(task)
