"""The positions from which games begin. A match's all differ, since at fixed nodes a repeat would replay its games."""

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


def _after_random_moves(board: chess.Board, plies: int, generator: random.Random) -> chess.Board:
    for _ in range(plies):
        if moves := sorted(board.legal_moves, key=chess.Move.uci):
            board.push(generator.choice(moves))
    return board


def at_random(plies: int, most: int, seed: int) -> list[chess.Board]:
    generator = random.Random(seed)
    boards = (_after_random_moves(chess.Board(), plies, generator) for _ in itertools.count())
    return list(itertools.islice(_distinct(boards, MOST_REPEATS), most))


def _double_fischer_random(generator: random.Random) -> chess.Board:
    white, black = (chess.Board.from_chess960_pos(generator.randrange(960)).board_fen().split("/") for _ in range(2))
    return chess.Board(f"{'/'.join(black[:4] + white[4:])} w KQkq - 0 1", chess960=True)


class Starts:
    """Those of self-play. Each depends only on the seed and its game's number, so a run can go on from any."""

    def __init__(self, book: list[Entry] | None, plies: int, chess960_share: float, seed: int) -> None:
        self._book, self._plies, self._chess960_share, self._seed = book or [], plies, chess960_share, seed
        if book == []:
            raise TrainerError("--openings: the book has no positions")
        random.Random(seed).shuffle(self._book)

    def of_game(self, number: int, attempt: int) -> chess.Board:
        """A book is gone through in turn, but an opening that has failed is replaced by any."""
        generator, book, plies = random.Random(f"{self._seed} {number} {attempt}"), self._book, self._plies
        if random.Random(f"{self._seed} {number}").random() < self._chess960_share:
            board = _double_fischer_random(generator)
        else:
            board = (
                _board_of(generator.choice(book) if attempt else book[number % len(book)]) if book else chess.Board()
            )
        return _after_random_moves(board, plies + generator.randrange(2), generator)
