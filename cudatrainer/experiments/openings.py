"""The positions from which a match's pairs begin. All differ, since at fixed nodes a repeat would replay its games."""

import itertools
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import chess

from cudatrainer.dataset.importers.pgn import DECORATION, first_board, legal_move
from cudatrainer.errors import TrainerError
from cudatrainer.experiments.books import Entry, read_book

MOST_REPEATS = 1000  # of random openings in a row, after which there count as being no more


def _board_of(entry: Entry) -> chess.Board:
    try:
        board = first_board({"FEN": entry.fen} if entry.fen else {})
        board.castling_rights = board.clean_castling_rights()
        for text in filter(None, (DECORATION.sub("", token) for token in entry.moves.split())):
            board.push(legal_move(board, text))
    except ValueError as error:
        raise TrainerError(f"{entry.path}, {entry.place}: {error}") from None
    return board


def _distinct(boards: Iterable[chess.Board], patience: float) -> Iterator[chess.Board]:
    seen, repeats = set(), 0
    for board in boards:
        if (key := board.epd()) not in seen and not board.is_game_over():
            seen.add(key)
            repeats = 0
            yield board
        elif (repeats := repeats + 1) > patience:
            return


def from_book(path: Path, most: int, seed: int) -> list[chess.Board]:
    """A PGN, or a list of FENs or EPDs, in a random order."""
    entries = read_book(path)
    random.Random(seed).shuffle(entries)
    return list(itertools.islice(_distinct(map(_board_of, entries), len(entries)), most))


def at_random(plies: int, most: int, seed: int) -> list[chess.Board]:
    def boards() -> Iterator[chess.Board]:
        choose = random.Random(seed).choice
        while True:
            board = chess.Board()
            while board.ply() < plies and (moves := sorted(board.legal_moves, key=chess.Move.uci)):
                board.push(choose(moves))
            yield board

    return list(itertools.islice(_distinct(boards(), MOST_REPEATS), most))
