"""A chunk's accumulator deltas in CUDA, as float16 in shared memory, from where the tables' gradients gather them."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from numba import cuda

from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.buffers import CHUNK, CHUNK_PLANES, Buffer, Workspace
from kernels.cuda import intrinsics
from kernels.cuda.float_l1 import deltas_unit
from kernels.cuda.intrinsics import bits_float, float_bits, high_float16, load2, load4, low_float16, store
from kernels.cuda.kernel import (
    TEAM,
    WARP,
    byte,
    device_formula,
    device_function,
    largest_in_warp,
    pack_bytes,
    pack_shorts,
    quantize,
)
from kernels.cuda.plans import GRADIENT_THREADS, TEAMS
from kernels.cuda.types import Floats, Four, T, Words, i32, u32
from kernels.formulas import ZERO, f32
from kernels.units import MAX_SHORT, TINY, L1Form

# A block of the FT gradient owns a span of 32 pairs. In shared memory a slot's deltas are a word a pair, in this order:
#
#   lane of the team that reads them   0            1            ...  7
#   pairs                              0 1 16 17    2 3 18 19    ...  14 15 30 31
#
# So a lane has four columns in the span's front half and four in its back half, and in a slab, where the sums are
# float32, a team moves each half as one whole line. Lanes 0 to 3 are a slot's part 0, and lanes 4 to 7 its part 1.
SPAN = 8 * TEAM  # columns
SPAN_PAIRS = SPAN // 2
DELTA_STRIDE = SPAN_PAIRS + 4  # words; so that eight lanes, writing to four slots, use all the banks
CHUNK_DELTAS = (CHUNK + 1) * DELTA_STRIDE
PLANE_WORDS = SPAN_PAIRS * 16 // 4
CHUNK_WEIGHTS = CHUNK_PLANES * PLANE_WORDS

FrontAndBack: TypeAlias = tuple[Four[T], Four[T]]
Two: TypeAlias = tuple[float, float]
Chunk: TypeAlias = tuple[int, int]  # its first slot, and how many it has


class SlotInputs(NamedTuple):
    """What the earlier kernels have left for each slot."""

    perspectives: Words
    accumulators: Words  # behind an L1 in floats, their deltas
    l1_halves: Words
    shorts: Words
    units: Floats
    slot_count: int
    float16_unit: float
    penalty: float  # what the sparsity penalty adds to the delta of each of L1's inputs


def slot_inputs(work: Workspace, l1_weights: Buffer) -> tuple[Buffer, ...]:
    """The accumulators and L1's deltas, units and weights. Of an L1 in floats, the first is the accumulator deltas."""
    source = work.accumulators if work.accumulator_deltas is None else work.accumulator_deltas
    return source.view(u32), work.slot_deltas.view(u32), work.slot_units, l1_weights.view(i32)


def slot_rounder(outputs: int) -> Callable[..., None]:
    @device_function
    def round_for_slots(
        deltas: Floats, at: int, slots: tuple[int, int], slot_count: int, shorts: Words, units: Floats, scales: Two
    ) -> None:
        """Writes a position's deltas as int16, [eight outputs][slot], for dp2a. The largest of them keeps 15 bits.

        The unit is so large that the penalty adds no more than one step of every weight would, which float16 holds.
        It also carries any NaN, which `max` and the integers would lose.
        """
        unit, penalty = scales
        largest, total = max(TINY, penalty * f32(1 / outputs)), ZERO
        for k in range(0, outputs, 4):
            a, b, c, d = load4(deltas, at + k)
            largest, total = max(largest, abs(a), abs(b), abs(c), abs(d)), total + (a + b) + (c + d)
        scale = MAX_SHORT / largest
        for k in range(outputs // 8):
            (a, b, c, d), (e, f, g, h) = load4(deltas, at + 8 * k), load4(deltas, at + 8 * k + 4)
            words = _shorts(a, b, scale), _shorts(c, d, scale), _shorts(e, f, scale), _shorts(g, h, scale)
            for slot in slots:
                store(shorts, 4 * (k * slot_count + slot), words)
        units[slots[0]] = units[slots[1]] = intrinsics.multiply_add(total, ZERO, unit / scale)

    return round_for_slots


@device_function
def _shorts(low: float, high: float, scale: float) -> int:
    return pack_shorts(quantize(low, scale), quantize(high, scale))


@device_function
def largest_unit(slot_units: Floats, first: int, end: int, room: Words, thread: int) -> float:
    """The largest among the slots `first` to `end`. The whole block calls it; `room` is busy until a barrier."""
    largest, slot = ZERO, u32(first + thread)
    while slot < end:
        largest, slot = max(largest, slot_units[slot]), u32(slot + GRADIENT_THREADS)
    largest = largest_in_warp(largest)
    if thread % WARP == 0:
        room[thread // WARP] = float_bits(largest)
    cuda.syncthreads()
    for warp in range(GRADIENT_THREADS // WARP):
        largest = max(largest, bits_float(room[warp]))
    return largest


@device_function
def fetch_pairs(accumulators: Words, perspective: int, column: int, width: int, has_back: bool) -> FrontAndBack[int]:
    """Eight pairs from `column` on, and the eight that lie half a span further."""
    at = perspective * (width >> 2) + (column >> 2)
    return load4(accumulators, at), load4(accumulators, at + (SPAN // 8 if has_back else 0))


@device_function
def _dot16(shorts: FrontAndBack[int], weights: Four[int], total: int) -> int:
    low, high = shorts
    total = intrinsics.dot4_signed(
        low[2], low[3], weights[1], intrinsics.dot4_signed(low[0], low[1], weights[0], total)
    )
    return intrinsics.dot4_signed(
        high[2], high[3], weights[3], intrinsics.dot4_signed(high[0], high[1], weights[2], total)
    )


class DeltaSource(NamedTuple):
    """The device functions that bring a chunk's deltas into shared memory."""

    stage_weights: Callable[..., None]
    write_deltas: Callable[..., None]  # of half a slot
    write_chunk: Callable[..., None]
    float16_unit: Callable[[float], float]  # what 1 is worth in the deltas of some slots, from their largest unit


def delta_source(form: L1Form | None) -> DeltaSource:
    if form is None:  # a kernel for an L1 in floats calls only the last two, but the others must have their types
        return delta_source(L1Form("pairwise", 16, 255))._replace(write_chunk=_copy_chunk, float16_unit=deltas_unit)
    factor = device_formula(ACCUMULATOR_ACTIVATIONS[form.activation].factor)
    outputs, pair_inputs, top, is_wide = form.outputs, form.pair_inputs, form.top, form.outputs > 16
    half_words, input_words, has_planes = form.planes * PLANE_WORDS, (1 + is_wide) * PLANE_WORDS, form.planes > 1
    # A delta is one product of an int16 and an int8 for each output, times the factor. No sum of four may overflow.
    units_in_one = f32(256 * outputs << form.largest_factor.bit_length())

    @device_function
    def stage_weights(
        weights: Words, l1: Words, l1_halves: Words, chunk: Chunk, pair: int, width: int, thread: int
    ) -> None:
        """Packs the span's L1 weights as bytes, for the L1 halves that a chunk has.

        A plane's order is [front or back][pair of eight][part][output], so a slot's two threads read different banks.
        """
        first_half, last_half = l1_halves[chunk[0]], l1_halves[u32(chunk[0] + chunk[1] - 1)]
        word, neurons = thread, u32((width >> 1) * pair_inputs)
        while word < u32(last_half + 1 - first_half) * half_words:
            l1_half, place = u32(first_half + word // half_words), u32(word % PLANE_WORDS // 4)
            own_pair = min(u32(pair + place // 16 * 16 + place % 2 * 8 + place % 16 // 2), u32((width >> 1) - 1))
            row = (l1_half >> 1) + l1_half * neurons + own_pair * pair_inputs + word % half_words // input_words
            a, b, c, d = load4(l1, row * outputs + word % input_words // PLANE_WORDS * 16 + word % 4 * 4)
            weights[word] = pack_bytes(a, b, c, d)
            word = u32(word + GRADIENT_THREADS)

    @device_function
    def at_input(shorts: tuple[FrontAndBack[int], ...], weights: Words, at: int, unit: Two) -> float:
        """Beside the unit of the products comes the penalty."""
        total = _dot16(shorts[0], load4(weights, at), 0)
        total = _dot16(shorts[1], load4(weights, at + PLANE_WORDS), total) if is_wide else total
        return intrinsics.multiply_add(f32(total), unit[0], unit[1])

    @device_function
    def pair_deltas(shorts: tuple[FrontAndBack[int], ...], weights: Words, at: int, unit: Two, a: int, b: int) -> int:
        """Returns the float16 deltas of the neighbouring accumulators `a` and `b`. They are zero at a clamp."""
        first = at_input(shorts, weights, at, unit)
        second = first if pair_inputs == 1 else at_input(shorts, weights, at + input_words, unit)
        first = first * f32(factor(a, b)) if u32(a - 1) < top - 1 else ZERO
        return intrinsics.pack_float16s(first, second * f32(factor(b, a)) if u32(b - 1) < top - 1 else ZERO)

    @device_function
    def lane_deltas(shorts: tuple[FrontAndBack[int], ...], w: Words, at: int, unit: Two, a: int, b: int) -> Four[int]:
        """Returns what one lane will read: the deltas of a word of the front half, and of one of the back half."""
        return (
            pair_deltas(shorts, w, at, unit, byte(a, 0), byte(a, 1)),
            pair_deltas(shorts, w, at + 8, unit, byte(a, 2), byte(a, 3)),
            pair_deltas(shorts, w, at + PLANE_WORDS // 2, unit, byte(b, 0), byte(b, 1)),
            pair_deltas(shorts, w, at + PLANE_WORDS // 2 + 8, unit, byte(b, 2), byte(b, 3)),
        )

    @device_function
    def write_deltas(
        deltas: Words, first: int, index: int, part: int, pairs: FrontAndBack[int], by_slot: SlotInputs, weights: Words
    ) -> None:
        """One of the two parts of a slot's deltas: what four lanes will read."""
        _, _, l1_halves, words, slot_units, slot_count, float16_unit, penalty = by_slot
        slot, at, (front, back) = u32(first + index), u32(index * DELTA_STRIDE + 16 * part), pairs
        early = load4(words, 4 * slot), load4(words, 4 * (slot_count + slot))
        later = u32(2 * slot_count + slot)
        late = (load4(words, 4 * later), load4(words, 4 * (slot_count + later))) if is_wide else early
        shorts, unit = (early, late), (slot_units[slot] / float16_unit, penalty / float16_unit)
        weights_at = u32(u32(l1_halves[slot] - l1_halves[first]) * half_words + 4 * part)
        if has_planes:  # unrolled, ptxas would fetch the later lanes' weights early, and run out of registers
            end = u32(at + 16)
            while at != end:
                store(deltas, at, lane_deltas(shorts, weights, weights_at, unit, front[0], back[0]))
                front, back = front[1:] + front[:1], back[1:] + back[:1]
                at, weights_at = u32(at + 4), u32(weights_at + 16)
            return
        store(deltas, at, lane_deltas(shorts, weights, weights_at, unit, front[0], back[0]))
        store(deltas, at + 4, lane_deltas(shorts, weights, weights_at + 16, unit, front[1], back[1]))
        store(deltas, at + 8, lane_deltas(shorts, weights, weights_at + 32, unit, front[2], back[2]))
        store(deltas, at + 12, lane_deltas(shorts, weights, weights_at + 48, unit, front[3], back[3]))

    @device_function
    def write_chunk(
        deltas: Words, chunk: Chunk, by_slot: SlotInputs, weights: Words, column: int, width: int, thread: int
    ) -> None:
        (first, count), part, index = chunk, u32(thread % 2), u32(thread // 2)
        while index < count:
            perspective = by_slot.perspectives[u32(first + index)]
            pairs = fetch_pairs(by_slot.accumulators, perspective, column + 16 * part, width, column + SPAN <= width)
            write_deltas(deltas, first, index, part, pairs, by_slot, weights)
            index = u32(index + GRADIENT_THREADS // 2)

    return DeltaSource(stage_weights, write_deltas, write_chunk, device_function(lambda unit: units_in_one * unit))


@device_function
def _scaled(word: int, factor: float) -> int:
    return intrinsics.pack_float16s(low_float16(word) * factor, high_float16(word) * factor)


@device_function
def _copy_chunk(
    deltas: Words, chunk: Chunk, by_slot: SlotInputs, weights: Words, column: int, width: int, thread: int
) -> None:
    """Takes the deltas that `float_l1.py` has left to the segment's unit. A lane copies those that it will read."""
    (first, count), lane, index = chunk, u32(thread % TEAM), u32(thread // TEAM)
    (perspectives, given), to_back = by_slot[:2], SPAN // 4 if column + SPAN <= width else 0
    for _ in range(CHUNK // TEAMS):  # each round's loads are independent of the others', so their waits overlap
        slot = u32(first + min(index, u32(count - 1)))
        at, factor = perspectives[slot] * (width >> 1) + (column >> 1) + 2 * lane, deltas_unit(by_slot.units[slot])
        (a, b), (c, d), factor = load2(given, at), load2(given, at + to_back), factor / by_slot.float16_unit
        words = _scaled(a, factor), _scaled(b, factor), _scaled(c, factor), _scaled(d, factor)
        store(deltas, index * DELTA_STRIDE + 4 * lane, words)
        index = u32(index + TEAMS)
