"""Orders the pairs so that those that are active together share a group of L1 inputs.

A sample is one perspective of one position. Each pair has a bit for each sample, set if its product is not zero.
A group is live in the samples of the union of its pairs' bits, and an order costs the sum of those unions' sizes.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.net_values import transform
from cudatrainer.dataset.features import Examples
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.sparsity import L1_GROUP
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.simd import popcount
from kernels.spec import ceil_div

Bits: TypeAlias = NDArray[np.int64]  # [set][word]
Order: TypeAlias = NDArray[np.int64]  # the old pair at each new place

WORD_BITS = 64
BLOCK_WORDS = 512  # a block of one pair's bits stays in the first-level cache while the masks go by
MASKS_AT_ONCE = 64  # and their blocks stay in L2


class Activity(NamedTuple):
    bits: Bits
    samples: int

    @classmethod
    def of(cls, net: PackedNet, examples: Examples) -> "Activity":
        samples, pairs = net.architecture.perspectives * len(examples.output_buckets), net.architecture.topology.neurons
        octets = np.zeros((pairs, 8 * ceil_div(samples, WORD_BITS)), np.uint8)
        at = 0
        for chunk in transform(net, examples):
            packed = np.packbits(chunk.inputs.reshape(-1, pairs) != 0, axis=0).T
            octets[:, at : at + packed.shape[1]] = packed
            at += packed.shape[1]
        return cls(octets.view(np.int64), samples)

    def live_share(self, order: Order) -> float:
        unions = np.bitwise_or.reduce(self.bits[order.reshape(-1, L1_GROUP)], axis=1)
        return int(np.bitwise_count(unions.view(np.uint64)).sum()) / (len(unions) * self.samples)


@compiled
def _union_sizes(masks: Bits, bits: Bits, pairs: Order) -> NDArray[np.int64]:
    """[mask][index in pairs]"""
    sizes = np.zeros((len(masks), len(pairs)), np.int64)
    for first_mask in range(0, len(masks), MASKS_AT_ONCE):
        for first in range(0, bits.shape[1], BLOCK_WORDS):
            for index, pair in enumerate(pairs):
                own = bits[pair, first : first + BLOCK_WORDS]
                for mask in range(first_mask, min(first_mask + MASKS_AT_ONCE, len(masks))):
                    others, size = masks[mask, first : first + BLOCK_WORDS], 0
                    for word in range(len(own)):
                        size += popcount(own[word] | others[word])
                    sizes[mask, index] += size
    return sizes


def greedy_order(activity: Activity) -> Order:
    """Caissa's method: each place takes the pair that wakes its group in the fewest further samples."""
    bits = activity.bits
    order, remaining = np.empty(len(bits), np.int64), np.arange(len(bits))
    for place in range(len(bits)):
        if place % L1_GROUP == 0:
            union = np.zeros((1, bits.shape[1]), np.int64)
        best = _union_sizes(union, bits, remaining).argmin()
        order[place], remaining = remaining[best], np.delete(remaining, best)
        union |= bits[order[place]]
    return order


def improve_by_swaps(activity: Activity, order: Order) -> Order:
    """Swaps pairs between groups until no swap lowers the cost."""
    bits, order, places = activity.bits, order.copy(), np.arange(len(order))
    group_of = places // L1_GROUP
    mates = np.array([places ^ offset for offset in range(1, L1_GROUP)])
    costs = np.empty((len(order), len(order)), np.int64)  # [place][pair] of the place's group if it held that pair
    changed = np.ones(len(order) // L1_GROUP, bool)
    while changed.any():
        stale = places[changed[group_of]]
        costs[stale] = _union_sizes(np.bitwise_or.reduce(bits[order[mates[:, stale]]]), bits, places)
        savings = costs[places, order][:, None] - costs[:, order]
        gains = np.where(group_of[:, None] < group_of, savings + savings.T, 0)
        firsts, seconds = np.nonzero(gains > 0)
        ranking = np.argsort(-gains[firsts, seconds], kind="stable")
        # Swaps that share no group do not affect each other's gain, so one round takes many, the best first.
        changed[:] = False
        for first, second in zip(firsts[ranking].tolist(), seconds[ranking].tolist(), strict=True):
            if not changed[first // L1_GROUP] and not changed[second // L1_GROUP]:
                changed[first // L1_GROUP] = changed[second // L1_GROUP] = True
                order[first], order[second] = order[second], order[first]
    return order


def find_orders(activity: Activity) -> dict[str, Order]:
    """The net's present order, the greedy one and the final one, which is never worse than either."""
    present, greedy = np.arange(len(activity.bits)), greedy_order(activity)
    start = min(greedy, present, key=activity.live_share)
    return {"original": present, "greedy": greedy, "swapped": improve_by_swaps(activity, start)}
