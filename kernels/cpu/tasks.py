"""How a CPU kernel shares its work.

Every thread of a launch calls the kernel once, with the same `tasks`: two int64, the next task's number and the
number of tasks. Threads claim tasks as they go, so one that is held up by the loader delays nobody.
"""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

kernel = njit(nogil=True, error_model="numpy", _nrt=False)

I32, I64 = ir.IntType(32), ir.IntType(64)


class Claims(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


@register_model(Claims)
class ClaimsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, claims: Claims) -> None:
        super().__init__(manager, claims, I64.as_pointer())


@intrinsic
def claimed(_: Any, tasks: Any) -> Any:
    """Iterates over the tasks that this thread gets."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return context.make_array(tasks)(context, builder, arguments[0]).data

    return Claims()(tasks), generate


@intrinsic
def count_arrival(_: Any, counters: Any, index: Any) -> Any:
    """Adds 1 to an int32 and returns it. The caller then sees all that the earlier callers wrote before their calls."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        counter = builder.gep(context.make_array(counters)(context, builder, arguments[0]).data, [arguments[1]])
        return builder.add(builder.atomic_rmw("add", counter, I32(1), "acq_rel"), I32(1))

    return types.int32(counters, types.intp), generate


@lower_builtin("iternext", Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim_next(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    task = builder.atomic_rmw("add", arguments[0], I64(1), "monotonic")
    result.set_valid(builder.icmp_signed("<", task, builder.load(builder.gep(arguments[0], [I64(1)]))))
    result.yield_(task)
