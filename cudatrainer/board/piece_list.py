"""Between a board and its list of 4-bit codes in the order of the squares, which most formats share.

Loops over the pieces take most of a conversion's time, so x86's PDEP and PEXT do the work where they are fast.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from cudatrainer.board.bitboards import Board, code_at, with_piece
from cudatrainer.board.bits import highest_bit
from cudatrainer.board.records import LOW_BITS
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Values, lowest_bit, popcount
from kernels.spec import MAX_PIECES

MICROCODED_BMI2 = "bdver4", "znver1", "znver2"  # slower than the loops


def _has_fast_bmi2() -> bool:
    _, processor, features = cpu_target.target_context.codegen().magic_tuple()
    return "+bmi2" in features.split(",") and processor not in MICROCODED_BMI2


def _bmi2(instruction: str) -> Callable[[int, int], int]:
    def generate(_: object, builder: ir.IRBuilder, __: object, arguments: Values) -> ir.Value:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        return builder.call(get_or_insert_function(builder.module, kind, f"llvm.x86.bmi.{instruction}.64"), arguments)

    return intrinsic(lambda _, word, mask: (types.int64(types.int64, types.int64), generate))


_deposit, _extract = _bmi2("pdep"), _bmi2("pext")


@inline
def unpack_by_loop(occupied: int, low_codes: int, high_codes: int) -> tuple[Board, bool]:
    """The board with the list's 4-bit codes as they are, and whether the codes after the last piece are all 0."""
    board = Board(0, 0, 0, 0, 0)
    while occupied:
        board = with_piece(board, occupied & -occupied, low_codes)
        low_codes, high_codes = low_codes >> 4 & (1 << 60) - 1 | high_codes << 60, high_codes >> 4 & (1 << 60) - 1
        occupied &= occupied - 1
    return board, low_codes | high_codes == 0


@inline
def pack_by_loop(board: Board) -> tuple[int, int]:
    squares, low_codes, high_codes = board.occupied, 0, 0
    for _ in range(min(popcount(squares), MAX_PIECES)):
        square = highest_bit(squares)
        low_codes, high_codes = low_codes << 4 | code_at(board, square), high_codes << 4 | low_codes >> 60 & 15
        squares ^= 1 << square
    return low_codes, high_codes


@inline
def _plane(occupied: int, low_codes: int, high_codes: int) -> int:
    return _deposit(_extract(low_codes, LOW_BITS) | _extract(high_codes, LOW_BITS) << 16, occupied)


@inline
def _unpack_by_bmi2(occupied: int, low_codes: int, high_codes: int) -> tuple[Board, bool]:
    ones, twos = _plane(occupied, low_codes, high_codes), _plane(occupied, low_codes >> 1, high_codes >> 1)
    fours, black = _plane(occupied, low_codes >> 2, high_codes >> 2), _plane(occupied, low_codes >> 3, high_codes >> 3)
    placed = popcount(ones) + popcount(twos) + popcount(fours) + popcount(black)
    return Board(occupied, ones, twos, fours, black), placed == popcount(low_codes) + popcount(high_codes)


@inline
def _pack_by_bmi2(board: Board) -> tuple[int, int]:
    low_codes = high_codes = 0
    for plane in (board.black, board.fours, board.twos, board.ones):
        bits = _extract(plane, board.occupied)
        low_codes = low_codes << 1 | _deposit(bits, LOW_BITS)
        high_codes = high_codes << 1 | _deposit(bits >> 16, LOW_BITS)
    return low_codes, high_codes


@inline
def nth_square_by_loop(squares: int, index: int) -> int:
    """64 if there are too few."""
    for _ in range(index):
        squares &= squares - 1
    return lowest_bit(squares)


@inline
def _nth_square_by_bmi2(squares: int, index: int) -> int:
    return lowest_bit(_deposit(1 << index, squares))


from_piece_list, to_piece_list, nth_square = (
    (_unpack_by_bmi2, _pack_by_bmi2, _nth_square_by_bmi2)
    if _has_fast_bmi2()
    else (unpack_by_loop, pack_by_loop, nth_square_by_loop)
)
