"""Replaying the moves of the formats that store whole games, Chess960 included."""

from typing import NamedTuple

from cudatrainer.board.bitboards import (
    KING_ATTACKS,
    KNIGHT_ATTACKS,
    PAWN_ATTACKS,
    Board,
    bishop_attacks,
    board_fault,
    code_at,
    is_in_check,
    pawns,
    rook_attacks,
    side,
    with_piece,
    without,
)
from cudatrainer.board.records import BLACK, KING, KNIGHT, PAWN, ROOK, VALID
from kernels.cpu.simd import inline, lowest_bit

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
def destinations(state: State, origin: int) -> int:
    """Where the mover's piece on `origin` can go, apart from castling and whatever the checks and pins."""
    board, black = state.board, state.black_to_move
    kind, own = code_at(board, origin) & 7, side(board, black)
    if kind == PAWN:
        forward = 8 - 16 * black
        single = 1 << (origin + forward & 63) & ~board.occupied
        double = 1 << (origin + 2 * forward & 63) & ~board.occupied if single & RANK_THREE << 24 * black else 0
        return PAWN_ATTACKS[black, origin] & (board.occupied & ~own | state.en_passant) | single | double
    if kind == KNIGHT:
        return KNIGHT_ATTACKS[origin] & ~own
    if kind == KING:
        return KING_ATTACKS[origin] & ~own
    straight = rook_attacks(origin, board.occupied) if kind >= ROOK else 0
    return (straight | (bishop_attacks(origin, board.occupied) if kind != ROOK else 0)) & ~own


@inline
def is_noisy(state: State, move: Move) -> bool:
    """Whether the move captures or promotes."""
    prey = side(state.board, 1 - state.black_to_move) | state.en_passant * (pawns(state.board) >> move.origin & 1)
    return (prey >> move.target & 1 != 0) | (move.promotion != 0)


@inline
def _can_take_en_passant(board: Board, black: int, target: int) -> bool:
    takers = PAWN_ATTACKS[1 - black, target] & pawns(board) & side(board, black)
    while takers:
        emptied = without(board, 1 << lowest_bit(takers) | 1 << (target ^ 8))
        if not is_in_check(with_piece(emptied, 1 << target, BLACK * black + PAWN), black):
            return True
        takers &= takers - 1
    return False


@inline
def play(state: State, move: Move) -> tuple[State, bool]:
    """The state after a move, and whether the move is legal. Castling across a check or a piece is let through."""
    board, black, rooks, en_passant, clock = state
    origin, target = 1 << move.origin, 1 << move.target
    code, own = code_at(board, move.origin), side(board, black)
    is_pawn = code & 7 == PAWN
    promotes = is_pawn & (target & BACK_RANKS != 0)
    legal = (own & origin != 0) & (promotes == (move.promotion != 0)) & (pawns(board) & BACK_RANKS == 0)
    lifted = origin | target
    if is_pawn and target == en_passant:
        lifted |= 1 << (move.target ^ 8)
    after = without(board, lifted)
    if move.castles:
        king, rook = (0x40, 0x20) if move.target > move.origin else (0x04, 0x08)
        king, rook = king << 56 * black, rook << 56 * black
        legal &= (code & 7 == KING) & (rooks & own & target != 0) & (after.occupied & (king | rook) == 0)
        after = with_piece(with_piece(after, king, code), rook, BLACK * black + ROOK)
    else:
        legal &= destinations(state, move.origin) & target != 0
        after = with_piece(after, target, code | move.promotion)
    if not legal or board_fault(after) != VALID or is_in_check(after, black):
        return state, False
    rooks &= ~(lifted | own) if code & 7 == KING else ~lifted
    en_passant, passed = 0, (move.origin + move.target) >> 1
    if is_pawn and abs(move.target - move.origin) == 16 and _can_take_en_passant(after, 1 - black, passed):
        en_passant = 1 << passed
    clock = 0 if is_pawn or board.occupied & ~own & target else clock + 1
    return State(after, 1 - black, rooks, en_passant, clock), True
