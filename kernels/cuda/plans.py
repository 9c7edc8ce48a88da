"""What CUDA works out from the batches alone, beside the forward pass: the chunks' plans and the rows that are due.

`sum_ft_gradient` keeps the sums of a segment's most used rows, the hot ones, in registers. Each of its 32 teams has
one in each of 8 rounds. In round 0 the four teams of a warp split one row, since the first few are by far the longest.

A plan is, in words:

header        the number of cold rows, the plan's length, and two spare words
hot lists     [round][team] a descriptor
cold lists    a descriptor for each other row that the chunk uses
slot numbers  a quad of four a word. Each list is ascending, and filled up with CHUNK

A descriptor is `first word | quads << 12 | row << 18`, with FIRST_VISIT set if no earlier chunk of the segment has
used the row. So nothing needs to clear the slabs.
"""

from numba import cuda

from kernels.buffers import CHUNK, PLAN_WORDS, FtStep, PlannedBatch, Workspace
from kernels.cuda.intrinsics import load4, lowest_bit, store
from kernels.cuda.kernel import TEAM, WARP, device_function, kernel
from kernels.cuda.types import U32, F32s, Step, U32s, Words, u32
from kernels.forward import FEATURE_WORDS
from kernels.launchers import LaunchStream
from kernels.spec import BUCKET_ROWS

GRADIENT_THREADS = 256  # of a block of `sum_ft_gradient`, and of `plan_chunks`
WARPS, TEAMS, WARP_TEAMS = GRADIENT_THREADS // WARP, GRADIENT_THREADS // TEAM, WARP // TEAM
ROUNDS = 8
HOT_ROWS = WARPS + (ROUNDS - 1) * TEAMS
HOT_LISTS = 4
COLD_LISTS = HOT_LISTS + ROUNDS * TEAMS
FIRST_VISIT = 1 << 31
NEVER = (1 << 22) - 1  # the first slot of a row that a segment does not use


@device_function
def hot_rank(round_number: int, team: int) -> int:
    """The rank of the row that a team has in a round. Every other round goes backwards, which evens out the warps."""
    if round_number == 0:
        return u32(team // WARP_TEAMS)
    return u32(WARPS + (round_number - 1) * TEAMS + (TEAMS - 1 - team if round_number % 2 else team))


@device_function
def ranked_row(ranking: int) -> tuple[int, int]:
    """A ranking is `row | first slot << 10`."""
    return u32(ranking & 0x3FF), u32(ranking >> 10)


@kernel(BUCKET_ROWS)
def _rank_rows(segments: U32s, chunks: U32s, features: U32s, row_entries: U32s, rankings: U32s, pad: U32) -> None:
    """A block counts a segment's entries by row. Then a thread owns a row, and finds its rank by comparing with all."""
    entries = cuda.shared.array(BUCKET_ROWS, u32)
    first_slots = cuda.shared.array(BUCKET_ROWS, u32)
    keys = cuda.shared.array(BUCKET_ROWS, u32, alignment=16)
    row = u32(cuda.threadIdx.x)
    slab, first_chunk, chunk_count, bucket = load4(segments, 4 * cuda.blockIdx.x)
    if chunk_count == 0:
        row_entries[u32(slab * BUCKET_ROWS + row)] = 0
        return
    entries[row], first_slots[row] = 0, NEVER
    cuda.syncthreads()

    last_first, last_count, _, _ = load4(chunks, 4 * (first_chunk + chunk_count - 1))
    word = u32(chunks[u32(4 * first_chunk)] * FEATURE_WORDS + 4 * row)
    end = u32((last_first + last_count) * FEATURE_WORDS)
    while word < end:
        words = load4(features, word)
        for k in range(8):
            feature = u32(words[k // 2] >> 16 * (k % 2) & 0xFFFF)
            if feature != pad:
                used = u32(feature - bucket * BUCKET_ROWS)
                cuda.atomic.add(entries, used, 1)
                cuda.atomic.min(first_slots, used, u32(word // FEATURE_WORDS))
        word = u32(word + 4 * BUCKET_ROWS)
    cuda.syncthreads()

    keys[row] = key = u32(entries[row] << 10 | row)  # no two are equal
    cuda.syncthreads()

    rank = u32(0)
    for other in range(0, BUCKET_ROWS, 4):
        a, b, c, d = load4(keys, other)
        rank = u32(rank + (a > key) + (b > key) + (c > key) + (d > key))
    row_entries[u32(slab * BUCKET_ROWS + row)] = key >> 10
    rankings[u32(slab * BUCKET_ROWS + rank)] = row | first_slots[row] << 10


MASK_WORDS = CHUNK // WARP
ALL_MASKS = BUCKET_ROWS * MASK_WORDS
THREAD_ROWS = BUCKET_ROWS // GRADIENT_THREADS


@device_function
def _write_list(plans: Words, at: int, masks: Words, row: int) -> None:
    """The numbers of a row's set bits, four to a word."""
    quad, filled = u32(0), u32(0)
    for word in range(MASK_WORDS):
        bits = masks[row * MASK_WORDS + word]
        while bits:
            quad = u32(quad >> 8 | u32(word * WARP + lowest_bit(bits)) << 24)
            bits, filled = u32(bits & (bits - 1)), u32(filled + 1)
            if filled % 4 == 0:
                plans[u32(at + filled // 4 - 1)] = quad
    if filled % 4:
        for _ in range(4 - filled % 4):
            quad = u32(quad >> 8 | CHUNK << 24)
        plans[u32(at + filled // 4)] = quad


@device_function
def _describe_hot_list(plans: Words, at: int, rank: int, word: int, quads: int) -> None:
    """The inverse of `hot_rank`."""
    if rank < WARPS:
        for part in range(WARP_TEAMS):
            begin, end = u32(quads * part // WARP_TEAMS), u32(quads * (part + 1) // WARP_TEAMS)
            plans[u32(at + rank * WARP_TEAMS + part)] = word + begin | (end - begin) << 12
    else:
        round_number, place = u32(1 + (rank - WARPS) // TEAMS), u32((rank - WARPS) % TEAMS)
        team = TEAMS - 1 - place if round_number % 2 else place
        plans[u32(at + round_number * TEAMS + team)] = word | quads << 12


@kernel(GRADIENT_THREADS, resident=2)
def _plan_chunks(chunks: U32s, features: U32s, rankings: U32s, plans: U32s, pad: U32) -> None:
    """A block transposes a chunk through a bit matrix. Then each thread owns three of its rows.

    Integer atomics hand out the places in the plan. They decide which team sums a cold row, but not its sum.
    """
    masks = cuda.shared.array(ALL_MASKS, u32)
    taken = cuda.shared.array(2, u32)  # cold descriptors, and words of slot numbers
    list_quads = cuda.local.array(THREAD_ROWS, u32)
    list_starts = cuda.local.array(THREAD_ROWS, u32)
    cold_places = cuda.local.array(THREAD_ROWS, u32)
    thread, plan = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x * PLAN_WORDS)
    first, count, slab, _ = load4(chunks, 4 * cuda.blockIdx.x)
    for k in range(thread, ALL_MASKS, GRADIENT_THREADS):
        masks[k] = 0
    if thread < 2:
        taken[thread] = 0
    cuda.syncthreads()

    for k in range(thread, count * FEATURE_WORDS, GRADIENT_THREADS):
        slot, word = u32(k) // FEATURE_WORDS, features[u32(first * FEATURE_WORDS + k)]
        for feature in (u32(word & 0xFFFF), u32(word >> 16)):
            if feature != pad:
                cuda.atomic.or_(masks, feature % BUCKET_ROWS * MASK_WORDS + slot // WARP, u32(1 << slot % WARP))
    cuda.syncthreads()

    for k in range(THREAD_ROWS):
        rank, entries = u32(k * GRADIENT_THREADS + thread), 0
        row, _ = ranked_row(rankings[u32(slab * BUCKET_ROWS + rank)])
        for word in range(MASK_WORDS):
            entries += cuda.popc(masks[row * MASK_WORDS + word])
        quads = u32((entries + 3) >> 2)
        list_quads[k] = quads
        cold_places[k] = cuda.atomic.add(taken, 0, u32((quads > 0) & (rank >= HOT_ROWS)))
        list_starts[k] = cuda.atomic.add(taken, 1, quads)
    cuda.syncthreads()

    cold_rows = taken[0]
    first_word = u32(COLD_LISTS + cold_rows)
    for k in range(THREAD_ROWS):
        rank, quads, word = u32(k * GRADIENT_THREADS + thread), list_quads[k], u32(first_word + list_starts[k])
        row, first_slot = ranked_row(rankings[u32(slab * BUCKET_ROWS + rank)])
        _write_list(plans, plan + word, masks, row)
        if rank < HOT_ROWS:
            _describe_hot_list(plans, plan + HOT_LISTS, rank, word, quads)
        elif quads:
            flag = FIRST_VISIT if first_slot >= first else 0
            plans[u32(plan + COLD_LISTS + cold_places[k])] = word | quads << 12 | row << 18 | flag
    if thread == 0:
        end = u32(first_word + taken[1])
        words = u32((end + 3) // 4 * 4)  # the plan is read 16 bytes at a time
        for spare in range(end, words):
            plans[u32(plan + spare)] = 0
        store(plans, plan, (cold_rows, words, u32(0), u32(0)))


def prepare_ft_gradient(stream: LaunchStream, batch: PlannedBatch) -> None:
    counts, pad, lists = batch.counts, batch.topology.ft.padding, (batch.chunks, batch.features.view(u32))
    stream.launch(_rank_rows, counts.segments, batch.segments, *lists, batch.row_entries, batch.rankings, pad)
    stream.launch(_plan_chunks, counts.chunks, *lists, batch.rankings, batch.plans, pad)


SLABS_SHIFT = 8


@device_function
def _slabs_with(row: int, bucket: int, spills: Words, row_entries: Words) -> int:
    """A bit for each slab that has the row: bit 0 for the bucket's own, then one for each of its spill slabs."""
    slabs, bit = u32(row_entries[u32(bucket * BUCKET_ROWS + row)] > 0), u32(2)
    slab, end = spills[bucket], spills[u32(bucket + 1)]
    while slab < end:
        if row_entries[u32(slab * BUCKET_ROWS + row)]:
            slabs = u32(slabs | bit)
        slab, bit = u32(slab + 1), u32(2 * bit)
    return slabs


@device_function
def claim_steps(steps_applied: Words, steps: F32s, step: Step, steps_since_sync: int, row: int, is_due: int) -> int:
    """Returns how many steps a table's row takes now. The first row's thread notes this step for those that wait."""
    if row == 0:
        store(steps, 4 * steps_since_sync, (step.rate, step.unbias2, step.decay, step.looks_ahead))
    taken = steps_applied[row] if steps_since_sync else u32(0)
    steps_applied[row] = steps_since_sync + 1 if is_due else taken
    return u32(steps_since_sync + 1 - taken if is_due else 0)


@kernel(BUCKET_ROWS)
def _schedule_rows(
    spills: U32s,
    row_entries: U32s,
    next_spills: U32s,
    next_row_entries: U32s,
    steps_applied: U32s,
    due: U32s,
    steps: F32s,
    step: Step,
    steps_since_sync: U32,
    is_last: U32,
) -> None:
    """A block takes a bucket, and a thread a row. It writes `steps | slabs << SLABS_SHIFT`, or 0 if the row waits."""
    bucket, row = u32(cuda.blockIdx.x), u32(cuda.threadIdx.x)
    at = u32(bucket * BUCKET_ROWS + row)
    slabs = _slabs_with(row, bucket, spills, row_entries)
    is_due = slabs | is_last | _slabs_with(row, bucket, next_spills, next_row_entries)
    due[at] = claim_steps(steps_applied, steps, step, steps_since_sync, at, is_due) | slabs << SLABS_SHIFT


def schedule_rows(
    stream: LaunchStream, batch: PlannedBatch, following: PlannedBatch | None, work: Workspace, step: FtStep
) -> None:
    usage = *batch.usage, *(following or batch).usage
    timing = step.constants.weights, step.steps_since_sync, following is None
    stream.launch(_schedule_rows, batch.topology.ft.buckets, *usage, *work.schedule, *timing)
