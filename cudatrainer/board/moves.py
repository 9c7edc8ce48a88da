"""Replaying the moves of the formats that store whole games, Chess960 included."""

from typing import NamedTuple

from cudatrainer.board.bitboards import (
    BETWEEN,
    PAWN_ATTACKS,
    SLIDES,
    STEPS,
    Board,
    code_at,
    is_in_check,
    pawns,
    queen_attacks,
    side,
    with_piece,
    without,
)
from cudatrainer.board.records import BLACK, KING, PAWN, ROOK
from kernels.cpu.inlining import inline
from kernels.cpu.simd import lowest_bit, peek, popcount

BACK_RANKS = 0xFF - (1 << 56)
RANK_THREE = 0xFF << 16


class State(NamedTuple):
    """All that is needed to play on from a position."""

    board: Board
    black_to_move: int
    castling_rooks: int
    en_passant: int  # a bitboard of the target square, or 0
    clock: int


class Move(NamedTuple):
    origin: int
    target: int  # in castling, the rook's square
    promotion: int  # a piece type; 0 for none
    castles: bool


@inline
def _pawn_moves(state: State, origin: int) -> int:
    black, occupied, forward = state.black_to_move, state.board.occupied, 8 - 16 * state.black_to_move
    single = 1 << (origin + forward & 63) & ~occupied
    double = (1 << (origin + 2 * forward & 63) & ~occupied) * (single & RANK_THREE << 24 * black != 0)
    return peek(PAWN_ATTACKS, 64 * black + origin) & (occupied | state.en_passant) | single | double


@inline
def destinations(state: State, origin: int) -> int:
    """Where the mover's piece on `origin` can go, apart from castling and whatever the checks and pins."""
    board, kind = state.board, code_at(state.board, origin) & 7
    # Working out every kind's moves takes less time than a branch on the kind, which cannot be predicted.
    slides = peek(SLIDES, 64 * kind + origin) & queen_attacks(origin, board.occupied)
    steps = peek(STEPS, 64 * kind + origin) | _pawn_moves(state, origin) * (kind == PAWN)
    return (slides | steps) & ~side(board, state.black_to_move)


@inline
def can_reach(state: State, move: Move) -> bool:
    """Whether the target is among those. That is much less work."""
    board, kind = state.board, code_at(state.board, move.origin) & 7
    is_clear = peek(BETWEEN, 64 * move.origin + move.target) & board.occupied == 0
    slides = peek(SLIDES, 64 * kind + move.origin) * is_clear
    steps = peek(STEPS, 64 * kind + move.origin) | _pawn_moves(state, move.origin) * (kind == PAWN)
    return ((slides | steps) & ~side(board, state.black_to_move)) >> move.target & 1 != 0


@inline
def is_noisy(state: State, move: Move) -> bool:
    """Whether the move captures or promotes."""
    prey = side(state.board, 1 - state.black_to_move) | state.en_passant * (pawns(state.board) >> move.origin & 1)
    return (prey >> move.target & 1 != 0) | (move.promotion != 0)


@inline
def takes_en_passant(state: State, move: Move) -> bool:
    return (pawns(state.board) >> move.origin & state.en_passant >> move.target & 1) != 0


@inline
def en_passant_at(board: Board, black: int, target: int) -> int:
    """The target's bit, if this side can legally take a pawn that has just passed it."""
    has_passed = (pawns(board) & side(board, 1 - black)) >> (target ^ 8) & ~board.occupied >> target & 1
    takers = (peek(PAWN_ATTACKS, 64 * (1 - black) + target) & pawns(board) & side(board, black)) * has_passed
    while takers:
        emptied = without(board, 1 << lowest_bit(takers) | 1 << (target ^ 8))
        if not is_in_check(with_piece(emptied, 1 << target, BLACK * black + PAWN), black):
            return 1 << target
        takers &= takers - 1
    return 0


@inline
def play(state: State, move: Move, is_in_reach: bool) -> tuple[State, bool]:
    """The state after a move, and whether the move is legal. Its board must be valid, and then stays so.

    Castling across a check or a piece is let through.
    """
    board, black, rooks, en_passant, clock = state
    origin, target = 1 << move.origin, 1 << move.target
    code, own = code_at(board, move.origin), side(board, black)
    is_pawn = code & 7 == PAWN
    promotes = is_pawn & (target & BACK_RANKS != 0)
    legal = (own & origin != 0) & (promotes == (move.promotion != 0)) & (pawns(board) & BACK_RANKS == 0)
    lifted = origin | target | (is_pawn & (target == en_passant)) << (move.target ^ 8)
    after = without(board, lifted)
    if move.castles:
        king, rook = (0x40, 0x20) if move.target > move.origin else (0x04, 0x08)
        king, rook = king << 56 * black, rook << 56 * black
        legal &= (code & 7 == KING) & (rooks & own & target != 0) & (after.occupied & (king | rook) == 0)
        after = with_piece(with_piece(after, king, code), rook, BLACK * black + ROOK)
    else:
        legal &= is_in_reach
        after = with_piece(after, target, code | move.promotion)
    if not legal or popcount(after.fours & after.ones) != 2 or is_in_check(after, black):
        return state, False
    rooks &= ~(lifted | own * (code & 7 == KING))
    is_double_push = is_pawn & (move.origin ^ move.target == 16)
    en_passant = en_passant_at(after, 1 - black, (move.origin + move.target) >> 1) if is_double_push else 0
    clock = (clock + 1) * ((board.occupied & ~own & target == 0) & (not is_pawn))
    return State(after, 1 - black, rooks, en_passant, clock), True
