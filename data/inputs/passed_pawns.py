"""An example of inputs of one's own: a row for each passed pawn, by its side and its square."""

from cudatrainer.bitboards import PAWN, squares

# By square, the files on it and beside it.
NEAR_FILES = [sum(0x0101010101010101 << file for file in range(8) if abs(file - at % 8) <= 1) for at in range(64)]


def passed_pawns(own, enemy):
    for square in squares(own[PAWN]):
        if not (enemy[PAWN] & NEAR_FILES[square]) >> (square | 7) + 1:
            yield square
    for square in squares(enemy[PAWN]):
        if not own[PAWN] & NEAR_FILES[square] & (1 << (square & 56)) - 1:
            yield 64 + square
