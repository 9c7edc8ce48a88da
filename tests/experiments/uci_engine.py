"""A UCI engine that looks one ply ahead. Its net is a text file with a queen's value, or a word for how to fail.
A real net gives the queen a value of its own.

The switches make it behave as other engines do, and `Says` is what it prints after it has loaded a net.
`Log` names a file for the commands that it gets.
"""

import os
import signal
import sys
import time
import zlib
from pathlib import Path

import chess

SWITCHES = "IgnoreNet", "IgnoreNodes", "NoScores", "LoadsOnce"


def score_after(board, move, queen):
    board.push(move)
    values = {chess.PAWN: 100, chess.KNIGHT: 300, chess.BISHOP: 300, chess.ROOK: 500, chess.QUEEN: queen}
    score = sum(
        v * (len(board.pieces(p, not board.turn)) - len(board.pieces(p, board.turn))) for p, v in values.items()
    )
    score += board.is_checkmate() * (9000 if queen > 500 else -9000)  # a weak net avoids mating
    board.pop()
    return score


def go(board, net, options):
    is_in_a_game = bool(board.move_stack)
    if net == "slow" and is_in_a_game:
        time.sleep(1)
    if net == "stumbles" and is_in_a_game and not Path("stumbled").exists():
        Path("stumbled").touch()
        return "bestmove a1a1"
    if net == "crash" and is_in_a_game:
        print("assertion failed: accumulator", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
    if net == "hang" or (net == "tires" and is_in_a_game and Path("match.pgn").exists()):
        Path("busy.pid").write_text(str(os.getpid()))
        print("info string thinking", flush=True)
        time.sleep(60)
    queen = int(net) if net.lstrip("-").isdigit() else 900
    score, _, move = max(
        (score_after(board, m, queen), zlib.crc32(m.uci().encode()), m.uci()) for m in board.legal_moves
    )
    if not options.get("NoScores"):
        print(f"info depth 1 score cp {score}")
    return f"bestmove {'a1a1' if net == 'illegal' else move}"


def load(path, net, options):
    content = Path(path).read_bytes()
    offered = str(900 + zlib.crc32(content) % 1000) if b"\0" in content else content.decode().strip()
    if offered == "skipped" or options.get("IgnoreNet") or (net and options.get("LoadsOnce")):
        return net
    remarks = {"refuse": "Failed to load: wrong size", "unfit": f"info string {path} has 48 bytes, needs 64"}
    print(remarks.get(offered, f"info string loaded {path}{options.get('Says', '')}"), file=sys.stderr)
    return offered


def main():
    net, board, options, held = "", chess.Board(), {}, ""
    for line in sys.stdin:
        if options.get("Log"):
            with open(options["Log"], "a") as log:
                log.write(line)
        setup, _, moves = line.strip().partition(" moves ")
        if setup == "uci":
            print('id name Tiny "one" ply\noption name EvalFile type string default <empty>')
            print("option name Says type string default <empty>\noption name Log type string default <empty>")
            for name in (*SWITCHES, "Ponder", "UCI_Chess960"):
                print(f"option name {name} type check default false")
            print("uciok")
        elif setup == "isready":
            print("readyok")
        elif setup.startswith("setoption name "):
            name, _, value = setup.removeprefix("setoption name ").partition(" value ")
            options[name] = {"true": True, "false": False}.get(value, value)
            net = load(value, net, options) if name == "EvalFile" else net
        elif setup.startswith("position"):
            fen = setup.partition(" fen ")[2] or chess.STARTING_FEN
            board = chess.Board(fen, chess960=options.get("UCI_Chess960", False))
            for move in moves.split():
                board.push_uci(move)
        elif setup.startswith("go nodes") and options.get("IgnoreNodes"):
            held = go(board, net, options)
            print("info depth 2 nodes 900\ninfo depth 3 nodes 7000\ninfo depth 9 nodes 3000000")
        elif setup.startswith("go"):
            print(go(board, net, options))
        elif setup == "stop":
            print(held)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
