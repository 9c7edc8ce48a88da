"""A UCI engine that looks one ply ahead. Its net is a text file with a queen's value, or a word for how to fail."""

import os
import signal
import sys
import time
import zlib
from pathlib import Path

import chess


def score_after(board, move, queen):
    board.push(move)
    values = {chess.PAWN: 100, chess.KNIGHT: 300, chess.BISHOP: 300, chess.ROOK: 500, chess.QUEEN: queen}
    score = sum(
        v * (len(board.pieces(p, not board.turn)) - len(board.pieces(p, board.turn))) for p, v in values.items()
    )
    score += board.is_checkmate() * (9000 if queen > 500 else -9000)  # a weak net avoids mating
    board.pop()
    return score


def go(board, net):
    if net == "crash" and board.move_stack:
        print("assertion failed: accumulator", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if net == "hang":
        print("info string thinking", flush=True)
        time.sleep(60)
    queen = int(net) if net.lstrip("-").isdigit() else 900
    score, _, move = max(
        (score_after(board, m, queen), zlib.crc32(m.uci().encode()), m.uci()) for m in board.legal_moves
    )
    print(f"info depth 1 score cp {score}\nbestmove {'a1a1' if net == 'illegal' else move}")


def main():
    net, board, ignores = "", chess.Board(), False
    for line in sys.stdin:
        setup, _, moves = line.strip().partition(" moves ")
        if setup == "uci":
            print('id name Tiny "one" ply\noption name EvalFile type string default <empty>')
            print("option name IgnoreNet type check default false\nuciok")
        elif setup == "isready":
            print("readyok")
        elif setup == "setoption name IgnoreNet value true":
            ignores = True
        elif setup.startswith("setoption name EvalFile value ") and not ignores:
            net = Path(path := setup.split(" value ", 1)[1]).read_text().strip()
            print("Failed to load: wrong size" if net == "refuse" else f"info string loaded {path}", file=sys.stderr)
        elif setup.startswith("position"):
            board = chess.Board(setup.partition(" fen ")[2] or chess.STARTING_FEN)
            for move in moves.split():
                board.push_uci(move)
        elif setup.startswith("go nodes"):
            go(board, net)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
