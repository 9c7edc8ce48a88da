"""The types of CUDA code.

numba widens integer arithmetic to 64 bits and float literals to float64, so results are cast back with `u32`, `i32`
and `f32`. An `int` or a `float` in an annotation is 32 bits wide.
"""

from typing import Annotated, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import numpy as np

from kernels.dense_update import DenseScales
from kernels.formulas import AdamStep, Loss

T = TypeVar("T")

u32 = cast(type[int], np.uint32)
i32 = cast(type[int], np.int32)


class Pointer(Protocol[T]):
    """Global memory, or an array in shared memory or in registers. It has no bounds."""

    def __getitem__(self, index: int, /) -> T: ...
    def __setitem__(self, index: int, value: T, /) -> None: ...


Words: TypeAlias = Pointer[int]
Floats: TypeAlias = Pointer[float]
Four: TypeAlias = tuple[T, T, T, T]  # what one 16-byte access moves


class Parameter(NamedTuple):
    """What a kernel's annotation tells the compiler and the launch."""

    dtype: type  # a NumPy scalar type, or a named tuple of float32
    is_pointer: bool = False

    @property
    def floats(self) -> int:
        """How many a named tuple has; 0 for any other type."""
        return len(getattr(self.dtype, "_fields", ()))


U8s: TypeAlias = Annotated[Words, Parameter(np.uint8, is_pointer=True)]
U16s: TypeAlias = Annotated[Words, Parameter(np.uint16, is_pointer=True)]
U32s: TypeAlias = Annotated[Words, Parameter(np.uint32, is_pointer=True)]
I32s: TypeAlias = Annotated[Words, Parameter(np.int32, is_pointer=True)]
I64s: TypeAlias = Annotated[Words, Parameter(np.int64, is_pointer=True)]
F32s: TypeAlias = Annotated[Floats, Parameter(np.float32, is_pointer=True)]
U32: TypeAlias = Annotated[int, Parameter(np.uint32)]
F32: TypeAlias = Annotated[float, Parameter(np.float32)]
Step: TypeAlias = Annotated[AdamStep, Parameter(AdamStep)]
Scales: TypeAlias = Annotated[DenseScales, Parameter(DenseScales)]
GivenLoss: TypeAlias = Annotated[Loss, Parameter(Loss)]
