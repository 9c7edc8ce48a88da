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

from kernels.cpu.inlining import inline
from kernels.cpu.simd import Generated, Memory, Values, address_of

kernel = njit(nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)

I64 = ir.IntType(64)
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
def fetch_and_add(_: object, counters: types.Type, index: types.Type, amount: types.Type) -> Generated:
    """Raises an integer, and returns what it was. The caller then sees all that earlier callers had written."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        return builder.atomic_rmw("add", address_of(context, builder, signature, arguments), arguments[2], "acq_rel")

    return counters.dtype(counters, types.intp, counters.dtype), generate


@inline
def count_arrival(counters: Memory, index: int) -> int:
    """1 for the first to arrive."""
    return fetch_and_add(counters, index, 1) + 1


@lower_builtin("iternext", Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim_next(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values, result: _IternextResult
) -> None:
    task = builder.atomic_rmw("add", arguments[0], I64(1), "monotonic")
    result.set_valid(builder.icmp_signed("<", task, builder.load(builder.gep(arguments[0], [I64(1)]))))
    result.yield_(task)
