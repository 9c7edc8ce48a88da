"""Corrects results from Syzygy tablebases, which python-chess probes."""

from pathlib import Path

import chess
import chess.syzygy
import numpy as np

from cudatrainer.board.records import BLACK_WINS, DRAW, UNKNOWN, WHITE_WINS
from cudatrainer.dataset.exporters.games import trace
from cudatrainer.dataset.importers.entries import Entries
from cudatrainer.errors import TrainerError, file_errors

WIN = 2  # a 1 is a win that the fifty moves prevent


def _board_of(entry: np.void) -> chess.Board:
    occupied, ones, twos, fours, black = (int(entry[k]) & chess.BB_ALL for k in range(5))
    board = chess.Board(None)
    board.pawns, board.knights = occupied & ~(ones | twos | fours), ones & ~(twos | fours)
    board.bishops, board.rooks, board.queens, board.kings = twos & ~ones, twos & ones, fours & ~ones, fours & ones
    board.occupied, board.occupied_co, board.turn = occupied, [black, occupied ^ black], not entry["black_to_move"]
    board.ep_square = int(entry["en_passant"]) + (40 if board.turn else 16) if entry["en_passant"] < 8 else None
    return board


class Tablebases:
    def __init__(self, folders: list[Path]) -> None:
        self._tables = chess.syzygy.Tablebase()
        for folder in folders:
            with file_errors(folder, "read the tablebases"):
                if not self._tables.add_directory(str(folder), load_dtz=False):
                    raise TrainerError(f"--syzygy {folder}: it has no .rtbw files")
        self._most_pieces = max(map(len, self._tables.wdl)) - 1  # they have names such as KQvK

    def close(self) -> None:
        self._tables.close()

    def _result(self, entry: np.void) -> int:
        board = _board_of(entry)
        try:
            outcome = self._tables.get_wdl(board) if board.is_valid() else None
        except (OSError, ValueError, IndexError) as error:
            raise TrainerError(f"--syzygy: the table for {board.board_fen()} is damaged: {error}") from None
        if outcome is None:
            return UNKNOWN
        return DRAW if abs(outcome) < WIN else WHITE_WINS if (outcome > 0) == board.turn else BLACK_WINS

    def correct(self, entries: Entries) -> int:
        """A position in the tables gets its own result, and the game before it that of the first such.

        Returns how many results have changed.
        """
        is_small = np.bitwise_count(entries["occupied"].view(np.uint64)) <= self._most_pieces
        probed = np.flatnonzero(is_small & (entries["castling"] == 0) & (entries["inner_rooks"] == 0))
        found = np.full(len(entries) + 1, UNKNOWN, np.uint8)
        found[probed] = [self._result(entry) for entry in entries[probed]]
        games, places = np.cumsum(np.append(trace(entries)[0], True)), np.arange(len(found))
        next_found = np.minimum.accumulate(np.where(found == UNKNOWN, len(entries), places)[::-1])[::-1]
        results = np.where(games[next_found] == games, found[next_found], UNKNOWN)[:-1]
        is_changed = (results != UNKNOWN) & (results != entries["result"])
        entries["result"][is_changed] = results[is_changed]
        return int(is_changed.sum())
