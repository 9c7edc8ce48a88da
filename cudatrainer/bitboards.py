"""What a function that lists inputs of one's own may import. A bitboard has bit 0 for a1, 7 for h1 and 63 for h8."""

from collections.abc import Iterator

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(6)
ALL_SQUARES = (1 << 64) - 1


def popcount(bitboard: int) -> int:
    return (bitboard & ALL_SQUARES).bit_count()


def lowest_square(bitboard: int) -> int:
    """64 if it has none."""
    return popcount((bitboard - 1) & ~bitboard)


def squares(bitboard: int) -> Iterator[int]:
    """From the lowest up. It can be compiled only as `for square in squares(...)`."""
    bitboard &= ALL_SQUARES
    while bitboard:
        yield lowest_square(bitboard)
        bitboard &= bitboard - 1
