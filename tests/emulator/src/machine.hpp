// Runs a launch: block after block, and in a block each warp from one barrier to the next. Both orders are random.
#pragma once

#include "memory.hpp"
#include "program.hpp"

struct Counts {
    uint64_t instructions = 0;   // of PTX, once for each warp that has a lane in it
    uint64_t copies = 0;         // those of them that only move a value
    uint64_t busiest_block = 0;  // its instructions
    uint64_t global_bytes = 0;   // as the lanes ask for them
    uint64_t stored_bytes = 0;   // those of them that are written
    uint64_t distinct_bytes = 0;  // the same, with a value that several lanes of a warp share counted once
    uint64_t sectors = 0;         // of 32 bytes, by warp access
    uint64_t global_atomics = 0, shared_atomics = 0;  // by lane
    uint64_t shared_accesses = 0;                     // by warp
    uint64_t bank_conflicts = 0;                      // the extra cycles that they take
    uint64_t wavefronts = 0;  // cycles of the path that L1 and shared memory share: global lines, and passes of the banks
};

struct SharedArray {
    explicit SharedArray(size_t size) : bytes(size), writers(size / 4 + 1), readers(size / 4 + 1) {}
    std::vector<std::byte> bytes;
    std::vector<Stamp> writers, readers;
};

// What an access needs to know of the running block.
struct Block {
    DeviceMemory& memory;
    Counts* counts;  // null unless they are asked for
    uint32_t threads;
    std::vector<SharedArray> shared;
    Stamp launch_start = 0, block_start = 0, stretch_start = 0;

    Stamp stamp_of(uint32_t thread) const { return stretch_start + thread; }
    Stamp several_threads() const { return stretch_start + threads; }
    Stamp atomics() const { return stretch_start + threads + 1; }
    void begin_stretch() {
        stretch_start = memory.next_stamp;
        memory.next_stamp += threads + 2;
    }
};

struct Launch {
    uint32_t blocks, threads;
    void** parameters;
    long dropped_barrier;  // -1, or the number of a barrier to ignore
    Counts* counts;
    uint32_t seed;  // of the orders
};

// Marks the allocations that the kernel reads and writes.
void run_kernel(const Program&, const Launch&, DeviceMemory&);
