"""The order of data: keyed permutations to visit it in, and whether records are still in the order of their games."""

import numpy as np

from cudatrainer.board.bits import random_bits, random_key
from cudatrainer.board.records import Records
from cudatrainer.support.compile_cache import compiled

# In game order most neighbours are alike, and after a shuffle almost none.
MOST_SQUARES_APART, MOST_ALIKE = 4, 0.1


def count_alike_neighbours(records: Records) -> int:
    """Pairs that look a move or two apart. Every other position of a game is stored upside down."""
    occupied = np.ascontiguousarray(records[:, 0]).view(np.uint64)
    this, following = occupied[:-1], occupied[1:]
    apart = np.minimum(np.bitwise_count(this ^ following), np.bitwise_count(this ^ following.byteswap()))
    return int(np.count_nonzero((apart <= MOST_SQUARES_APART) & (2 * apart <= np.bitwise_count(this))))


def is_game_order(alike: int, pairs: int) -> bool:
    return alike > max(MOST_ALIKE * pairs, 1)


@compiled
def permute(index: int, count: int, key: int) -> int:
    """A keyed permutation of range(count): a Feistel network, repeated until it lands within the range."""
    bits = 1
    while 1 << 2 * bits < count:
        bits += 1
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for stage in range(6):
            left, right = right, left ^ (random_bits(key, 8 * right + stage) & mask)
        index = left << bits | right
        if index < count:
            return index


def share_of_pass(count: int, parts: int, number: int, key: int) -> list[int]:
    """Each pass deals range(count) into so many parts. These are the members of one, counting on from pass to pass."""
    lap, place = divmod(number, parts)
    order = random_key(key, "pass", lap)
    return [permute(k, count, order) for k in range(place * count // parts, (place + 1) * count // parts)]
