"""Writers of every format, on python-chess alone. They share no code with the readers."""

import json
import struct
from collections.abc import Callable

import chess
import chess.pgn

from tests.dataset.importers.games import Game, Ply, plies_of

Pieces = dict[int, int]  # codes by square


def _codes(board: chess.Board) -> Pieces:
    return {square: piece.piece_type - 1 + 8 * (not piece.color) for square, piece in board.piece_map().items()}


def _piece_list(codes: Pieces) -> bytes:
    return sum(codes[square] << 4 * k for k, square in enumerate(sorted(codes))).to_bytes(16, "little")


def _target(board: chess.Board) -> int | None:
    return board.ep_square if board.has_legal_en_passant() else None


def _rights(board: chess.Board) -> int:
    sides = board.has_kingside_castling_rights, board.has_queenside_castling_rights
    return sum(sides[k % 2](k < 2) << k for k in range(4))


def _for_mover(ply: Ply) -> tuple[int, int]:
    """The score, and the result as -1, 0 or 1."""
    sign = 1 if ply.board.turn else -1
    return sign * ply.score, sign * int(2 * ply.points - 1)


def _move_parts(ply: Ply, kinds: str) -> tuple[int, int, int, int]:
    """From, to, promotion code and kind. `kinds` orders ordinary, en passant, castling and promotion."""
    board, move, target = ply.board, ply.move, ply.move.to_square
    kind = "p" if move.promotion else "c" if board.is_castling(move) else "e" if board.is_en_passant(move) else "o"
    if kind == "c" and not board.chess960:
        target += 1 if board.is_kingside_castling(move) else -2
    return move.from_square, target, (move.promotion or chess.KNIGHT) - chess.KNIGHT, kinds.index(kind)


def caissa(ply: Ply) -> bytes:
    board, target = ply.board, _target(ply.board)
    state = (not board.turn) | min(board.halfmove_clock, 127) << 1, _rights(board) | (target % 8 if target else 15) << 4
    labels = ply.score, [2, 0, 1][int(2 * ply.points)], 255
    return struct.pack(
        "<QHBB16shBB", board.occupied, board.fullmove_number, *state, _piece_list(_codes(board)), *labels
    )


def bullet(ply: Ply) -> bytes:
    board, (score, result) = ply.board if ply.board.turn else ply.board.mirror(), _for_mover(ply)
    kings = chess.lsb(board.kings & board.occupied_co[True]), chess.lsb(board.kings & board.occupied_co[False]) ^ 56
    return struct.pack("<Q16shBBB3x", board.occupied, _piece_list(_codes(board)), score, result + 1, *kings)


def marlin(ply: Ply) -> bytes:
    board, codes = ply.board, _codes(ply.board)
    codes |= {square: codes[square] + 3 for square in chess.SquareSet(board.clean_castling_rights())}
    state = (not board.turn) << 7 | (_target(board) or 64), board.halfmove_clock, board.fullmove_number
    return struct.pack("<Q16sBBHhBx", board.occupied, _piece_list(codes), *state, ply.score, int(2 * ply.points))


def viri(game: Game) -> bytes:
    moves = ((*_move_parts(ply, "oecp"), ply.score) for ply in game)
    entries = (struct.pack("<Hh", a | b << 6 | code << 12 | kind << 14, score) for a, b, code, kind, score in moves)
    return marlin(game[0]) + b"".join(entries) + bytes(4)


def stockfish_bin(ply: Ply) -> bytes:
    board, codes, target = ply.board, _codes(ply.board), _target(ply.board)
    fields = [(int(not board.turn), 1), (board.king(chess.WHITE) or 0, 6), (board.king(chess.BLACK) or 0, 6)]
    for square in chess.SQUARES_180:
        if square not in codes:
            fields.append((0, 1))
        elif codes[square] & 7 != 5:
            fields.append((1 | codes[square] << 1, 5))
    clock = min(board.halfmove_clock, 127)
    fields += [(_rights(board), 4), (1 | target << 1, 7) if target else (0, 1)]
    fields += [(clock & 63, 6), (board.fullmove_number, 16), (clock >> 6, 1)]
    stream = int("".join(f"{value:0{width}b}" for value, width in reversed(fields)), 2).to_bytes(32, "little")
    (a, b, code, kind), (score, result) = _move_parts(ply, "opec"), _for_mover(ply)
    return stream + struct.pack("<hHHbB", score, b | a << 6 | code << 12 | kind << 14, board.ply(), result, 255)


def _zigzag(number: int) -> int:
    number = (number + 32768) % 65536 - 32768
    return 2 * number if number >= 0 else -2 * number - 1


def _choice(options: list, chosen: object) -> str:
    return f"{options.index(chosen):0{(len(options) - 1).bit_length()}b}" if len(options) > 1 else ""


def _continuation(ply: Ply, previous: Ply) -> str:
    board, origin = ply.board.copy(stack=False), ply.move.from_square
    board.ep_square = _target(board)
    moves = [move for move in board.generate_pseudo_legal_moves(1 << origin) if not board.is_castling(move)]
    options = sorted((move.to_square, move.promotion or 0) for move in moves)
    if origin == board.king(board.turn):
        options += [(origin - 2, 0)] * board.has_queenside_castling_rights(board.turn)
        options += [(origin + 2, 0)] * board.has_kingside_castling_rights(board.turn)
    bits = _choice(list(chess.SquareSet(board.occupied_co[board.turn])), origin)
    bits += _choice(options, (ply.move.to_square, ply.move.promotion or 0))
    code = _zigzag(_for_mover(ply)[0] + _for_mover(previous)[0])
    while code > 15:
        bits, code = bits + f"1{code & 15:04b}", code >> 4
    return bits + f"0{code:04b}"


def chain(game: Game) -> bytes:
    stem, board = game[0], game[0].board
    codes = {square: 2 * (code & 7) + (code >> 3) for square, code in _codes(board).items()}
    codes |= {square: 13 + (square > 7) for square in chess.SquareSet(board.clean_castling_rights())}
    if target := _target(board):
        codes[target ^ 8] = 12
    if not board.turn:
        codes[board.king(chess.BLACK) or 0] = 15
    (a, b, code, kind), (score, result) = _move_parts(stem, "opce"), _for_mover(stem)
    labels = code | b << 2 | a << 8 | kind << 14, _zigzag(score), _zigzag(result) << 14 | board.ply()
    bits = "".join(map(_continuation, game[1:], game))
    stream = bytes(int(bits[k : k + 8].ljust(8, "0"), 2) for k in range(0, len(bits), 8))
    head = struct.pack(">Q16sHHHHH", board.occupied, _piece_list(codes), *labels, board.halfmove_clock, len(game) - 1)
    return head + stream


def chunk(payload: bytes) -> bytes:
    return b"BINP" + struct.pack("<I", len(payload)) + payload


def binpack(games: list[Game], chains_a_chunk: int = 4) -> bytes:
    starts = range(0, len(games), chains_a_chunk)
    return b"".join(chunk(b"".join(map(chain, games[k : k + chains_a_chunk]))) for k in starts)


def plain(ply: Ply) -> bytes:
    (score, result), board = _for_mover(ply), ply.board
    return f"fen {board.fen()}\nmove {ply.move.uci()}\nscore {score}\nply {board.ply()}\nresult {result}\ne\n".encode()


def bullet_text(ply: Ply) -> bytes:
    return f"{ply.board.fen()} | {ply.score} | {ply.points:.1f}\n".encode()


def caissa_text(ply: Ply) -> bytes:
    return f"{ply.board.fen(shredder=ply.board.chess960)} [{ply.points:.1f}] {ply.score}\n".encode()


def _result(ply: Ply) -> str:
    return ["0-1", "1/2-1/2", "1-0"][int(2 * ply.points)]


def epd(ply: Ply) -> bytes:
    board = ply.board
    line = board.epd(ce=_for_mover(ply)[0], c9=_result(ply), hmvc=board.halfmove_clock, fmvn=board.fullmove_number)
    return f"{line}\n".encode()


def csv(games: list[Game]) -> bytes:
    rows = (f"{ply.points},{ply.board.fen()},12,{ply.score:+}\n" for ply in plies_of(games))
    return "".join(["Result,FEN,depth,Evaluation\n", *rows]).encode()


def jsonl(ply: Ply) -> bytes:
    return f"{json.dumps({'fen': ply.board.fen(), 'cp': ply.score, 'result': _result(ply)})}\n".encode()


def pgn(game: Game) -> bytes:
    root = chess.pgn.Game()
    root.setup(game[0].board)
    root.headers["Result"] = _result(game[0])
    node: chess.pgn.GameNode = root
    for ply in game:
        node = node.add_variation(ply.move, comment=f"{_for_mover(ply)[0] / 100:+.2f}/12 0.031s")
    return (root.accept(chess.pgn.StringExporter(columns=80)) + "\n\n").encode()


def _each_ply(write: Callable[[Ply], bytes]) -> Callable[[list[Game]], bytes]:
    return lambda games: b"".join(map(write, plies_of(games)))


WRITERS: dict[str, Callable[[list[Game]], bytes]] = {
    "binpack": binpack,
    "bin": _each_ply(stockfish_bin),
    "plain": _each_ply(plain),
    "bullet": _each_ply(bullet),
    "bullet-text": _each_ply(bullet_text),
    "marlin": _each_ply(marlin),
    "viri": lambda games: b"".join(map(viri, games)),
    "caissa": _each_ply(caissa),
    "caissa-text": _each_ply(caissa_text),
    "pgn": lambda games: b"".join(map(pgn, games)),
    "epd": _each_ply(epd),
    "csv": csv,
    "jsonl": _each_ply(jsonl),
}
