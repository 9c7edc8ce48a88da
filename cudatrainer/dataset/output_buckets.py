"""Which output bucket a position trains: that of its material, or by a bucket leak that of one piece fewer or more.

A position whose output bucket, after the leak, is frozen must be drawn again. That is done in two steps with the same
outcome, so that batches stay full: the skip rules keep the position with the chance that its output bucket is not
frozen, and the leak then chooses among the output buckets that are not.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import OutputBucketTable

OWN, FEWER, MORE = range(3)


class OutputBucketDraw(NamedTuple):
    """Each array is by [pieces][whether there is a queen]."""

    keep_chances: NDArray[np.float64]
    leak_chances: NDArray[np.float64]  # of a position that is kept
    output_buckets: NDArray[np.uint8]  # and by OWN, FEWER or MORE; a leak goes either way with equal chance


@functools.lru_cache
def output_bucket_draw(
    table: OutputBucketTable, bucket_leak: float = 0.0, frozen: tuple[int, ...] = ()
) -> OutputBucketDraw:
    by_pieces, pieces = np.array(table, np.uint8), np.arange(len(table))
    own, fewer, more = (by_pieces.take(pieces + step, axis=0, mode="clip") for step in (0, -1, 1))
    own_is_frozen, fewer_is_frozen, more_is_frozen = (np.isin(each, frozen) for each in (own, fewer, more))
    staying = (1 - bucket_leak) * ~own_is_frozen
    leaking = bucket_leak / 2 * ~fewer_is_frozen + bucket_leak / 2 * ~more_is_frozen
    keep_chances = staying + leaking
    leak_chances = np.divide(leaking, keep_chances, out=np.zeros_like(leaking), where=keep_chances > 0)
    options = own, np.where(fewer_is_frozen, more, fewer), np.where(more_is_frozen, fewer, more)
    return OutputBucketDraw(keep_chances, leak_chances, np.stack(options, axis=2))
