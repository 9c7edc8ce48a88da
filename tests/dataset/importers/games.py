"""Random legal games, and what python-chess says that an importer should make of them."""

import functools
import random
from typing import NamedTuple

import chess
import numpy as np

# Pins against en passant, promotions, and castling with rooks under fire: random play rarely gets there.
SHARP_STARTS = (
    "r3k2r/pP4Pp/8/2pP4/5p2/8/Pp2P1pP/R3K2R w KQkq c6 0 21",
    "8/2p1p1p1/8/KP1P1P1r/1R1p1p1k/8/2P1P1P1/8 w - - 0 40",
    "6bk/1pp1p3/8/3P4/2p1p3/8/K2P1P2/1B6 b - - 3 300",
    "8/8/3k4/8/3r4/8/3RK3/8 w - - 90 120",
)


class Ply(NamedTuple):
    board: chess.Board  # before the move
    move: chess.Move
    score: int  # for White
    points: float  # White's


Game = list[Ply]


def _choose_move(board: chess.Board, generator: random.Random) -> chess.Move | None:
    moves = list(board.legal_moves)
    rare = [move for move in moves if move.promotion or board.is_castling(move) or board.is_en_passant(move)]
    return generator.choice(rare if rare and generator.random() < 0.6 else moves) if moves else None


@functools.cache
def random_games(seed: int, count: int, chess960: bool = False, plies: int = 120) -> list[Game]:
    generator, games = random.Random(seed), []
    for number in range(count):
        if chess960:
            board = chess.Board.from_chess960_pos(generator.randrange(960))
            if number % 2:  # clears the way for castling
                for square in chess.SquareSet(board.knights | board.bishops | board.queens):
                    board.remove_piece_at(square)
        else:
            board = chess.Board(SHARP_STARTS[number // 2 % len(SHARP_STARTS)] if number % 2 else chess.STARTING_FEN)
        game, points = [], generator.choice([0, 0.5, 1])
        for _ in range(generator.randrange(1, plies)):
            if not (move := _choose_move(board, generator)):
                break
            # Never 0, which could be taken for a placeholder. The large ones make a binpack's differences wrap.
            size = generator.randrange(1, generator.choice([30, 300, 3000, 31000]))
            game.append(Ply(board.copy(stack=False), move, size * generator.choice([-1, 1]), points))
            board.push(move)
        games.append(game)
    return games


def with_steady_scores(game: Game) -> Game:
    """An engine's scores drift towards the result. Random ones may seem to be the other side's."""
    drift = np.random.default_rng(len(game)).normal(12 * (game[0].points - 0.5), 15, len(game)).cumsum()
    return [ply._replace(score=int(score) or 1) for ply, score in zip(game, drift, strict=True)]


def plies_of(games: list[Game]) -> list[Ply]:
    return [ply for game in games for ply in game]


def broken_rule(ply: Ply, knows_move: bool) -> str | None:
    if knows_move and (ply.move.promotion or ply.board.is_capture(ply.move)):
        return "capture or promotion"
    if ply.board.is_check():
        return "in check"
    return "fewer than 4 pieces" if len(ply.board.piece_map()) < 4 else None


def expected_row(ply: Ply, has_state: bool = True) -> str:
    """The line of dumpData."""
    board, score, points = ply.board, ply.score, ply.points
    if board.turn == chess.BLACK:
        board, score, points = board.mirror(), -score, 1 - points
        board.ep_square = None
    corners = {"K": chess.BB_H1, "Q": chess.BB_A1, "k": chess.BB_H8, "q": chess.BB_A8}
    rights = "".join(letter for letter, corner in corners.items() if board.clean_castling_rights() & corner) or "-"
    state = f"{rights} {board.fen().split()[3]} {min(board.halfmove_clock, 127)} {board.fullmove_number}"
    if not has_state:
        state = f"- - 0 {max(13, 70 - 2 * len(board.piece_map()))}"
    return f"{board.board_fen()} w {state}\t{score}\t{[2, 0, 1][int(2 * points)]}\t255"
