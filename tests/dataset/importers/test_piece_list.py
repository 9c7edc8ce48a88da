import random

import numpy as np
import pytest
from numba import njit

from cudatrainer.board import piece_list
from cudatrainer.board.bitboards import Board

WAYS = {
    "loops": (piece_list.unpack_by_loop, piece_list.pack_by_loop),
    "this processor's": (piece_list.from_piece_list, piece_list.to_piece_list),
}


def signed(*words):
    return tuple(np.array([word % 2**64 for word in words], np.uint64).view(np.int64).tolist())


@pytest.mark.parametrize("way", WAYS)
def test_any_codes_on_any_squares_come_back_and_a_spare_one_is_noticed(way):
    unpack, pack = WAYS[way]
    to_board, to_list = njit(lambda a, b, c: unpack(a, b, c)), njit(lambda board: pack(board))
    generator = random.Random(1)
    for count in list(range(33)) * 20:
        pieces = [(square, generator.randrange(16)) for square in sorted(generator.sample(range(64), count))]
        planes = (sum((code >> bit & 1) << square for square, code in pieces) for bit in range(4))
        board = Board(*signed(sum(1 << square for square, _ in pieces), *planes))
        codes = sum(code << 4 * k for k, (_, code) in enumerate(pieces))
        assert to_board(board.occupied, *signed(codes, codes >> 64)) == (board, True)
        assert to_list(board) == signed(codes, codes >> 64)
        if count < 32:
            codes |= 1 << generator.randrange(4 * count, 128)
            assert to_board(board.occupied, *signed(codes, codes >> 64)) == (board, False)


@pytest.mark.parametrize("nth_square", [piece_list.nth_square_by_loop, piece_list.nth_square])
def test_the_nth_square(nth_square):
    find, (squares,) = njit(lambda a, b: nth_square(a, b)), signed(1 | 1 << 9 | 1 << 63)
    assert [find(squares, index) for index in (0, 1, 2, 3, 31)] == [0, 9, 63, 64, 64]
