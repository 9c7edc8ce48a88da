// Loads, stores and atomics, each checked against what other threads have done to the same word.
// No two threads count as ordered without a barrier, not even the lanes of one warp.
#include <array>
#include <bit>
#include <cstring>
#include <span>

#include "machine.hpp"

namespace {

enum class Space { GLOBAL, SHARED };
enum class Kind { LOAD, STORE, ATOMIC };

// The lanes of one access, and where they point.
struct Access {
    Access(const Warp& warp, const Instruction& instruction, Mask mask)
        : mask(mask), size(instruction.width * instruction.elements) {
        auto [row, is_wide] = instruction.operands[0];
        const Row &low = warp.rows[row], &high = warp.rows[is_wide ? row + 1 : Program::ZERO];
        for (int lane = 0; lane < LANES; ++lane)
            addresses[lane] = (low[lane] | uint64_t(high[lane]) << 32) + instruction.offset;
    }

    // The distinct addresses of some of the lanes, in order.
    std::span<uint64_t> distinct(Mask lanes, uint64_t* room) const {
        uint64_t* end = room;
        for (lanes &= mask; lanes; lanes &= lanes - 1) *end++ = addresses[std::countr_zero(lanes)];
        if (!std::is_sorted(room, end)) std::sort(room, end);
        return {room, std::unique(room, end)};
    }

    Mask mask;
    uint32_t size;
    uint64_t addresses[LANES];
};

void count_global(const Access& access, Kind kind, Counts& counts) {
    uint64_t room[LANES], last_sector = 0, last_line = 0;
    counts.global_bytes += std::popcount(access.mask) * access.size;
    counts.stored_bytes += kind == Kind::STORE ? std::popcount(access.mask) * access.size : 0;
    counts.global_atomics += kind == Kind::ATOMIC ? std::popcount(access.mask) : 0;
    for (uint64_t address : access.distinct(ALL_LANES, room)) {
        counts.distinct_bytes += access.size;
        counts.sectors += address / 32 != last_sector;
        counts.wavefronts += address / 128 != last_line;
        last_sector = address / 32, last_line = address / 128;
    }
}

// The banks serve 128 bytes a cycle, so wide accesses go by halves or quarters of a warp.
void count_shared(const Access& access, Kind kind, Counts& counts) {
    const uint32_t unit = std::max(access.size, 4u), together = 128 / unit;
    ++counts.shared_accesses;
    counts.shared_atomics += kind == Kind::ATOMIC ? std::popcount(access.mask) : 0;
    for (uint32_t first = 0; first < LANES; first += together) {
        uint64_t room[LANES], last = 0;
        int load[LANES] = {}, cycles = 1;
        for (uint64_t address : access.distinct(ALL_LANES >> (LANES - together) << first, room)) {
            if (address / unit != last) cycles = std::max(cycles, ++load[address / unit % together]);
            last = address / unit;
        }
        counts.bank_conflicts += cycles - 1;
        counts.wavefronts += last ? cycles : 0;  // no shared address is 0
    }
}

template <Kind KIND>
const char* const VERB = KIND == Kind::LOAD ? "reads" : "writes";

template <Kind KIND>
std::byte* claim_global(Block& block, uint64_t address, uint32_t size, Stamp self) {
    Allocation& allocation = block.memory.holding(address, size);
    (KIND == Kind::LOAD ? allocation.was_read : allocation.was_written) = true;
    const uint64_t offset = DeviceMemory::offset(address);
    for (Stamp& writer : std::span(allocation.writers() + offset / 4, (size + 3) / 4)) {
        if (KIND != Kind::STORE && writer == UNWRITTEN)
            fail("unwritten: a thread reads offset ", offset, " of ", allocation.name());
        bool is_ordered = writer < block.launch_start || (writer >= block.block_start && writer < block.stretch_start);
        if (!is_ordered && writer != self)
            fail(writer < block.block_start ? "race between blocks" : "missing barrier", ": a thread ", VERB<KIND>,
                 " offset ", offset, " of ", allocation.name(), ", which another has written");
        if (KIND == Kind::STORE) writer = self;
    }
    return allocation.bytes.data + offset;
}

template <Kind KIND>
std::byte* claim_shared(Block& block, uint64_t address, uint32_t size, Stamp self) {
    const uint64_t window = address >> Program::SHARED_WINDOW_BITS, offset = address % (1 << Program::SHARED_WINDOW_BITS);
    if (window >= block.shared.size() || offset + size > block.shared[window].bytes.size())
        fail("out of bounds: ", size, " bytes at offset ", offset, " of shared array ", window);
    SharedArray& array = block.shared[window];
    if (KIND == Kind::ATOMIC) self = block.atomics();
    for (uint64_t word = offset / 4; word < (offset + size + 3) / 4; ++word) {
        Stamp &writer = array.writers[word], &reader = array.readers[word];
        auto collides = [&](Stamp other) { return other >= block.stretch_start && other != self; };
        if (KIND != Kind::STORE && writer < block.block_start)
            fail("unwritten, or missing barrier: a thread reads offset ", offset, " of shared array ", window);
        if (collides(writer) || (KIND != Kind::LOAD && collides(reader)))
            fail("missing barrier: a thread ", VERB<KIND>, " offset ", offset, " of shared array ", window,
                 ", which another has ", collides(writer) ? "written" : "read");
        if (KIND == Kind::LOAD) reader = collides(reader) ? block.several_threads() : self;
        else writer = self;
    }
    return array.bytes.data() + offset;
}

// Calls `act(lane, bytes)` for each lane, once its access has passed the checks.
template <Space SPACE, Kind KIND, class Action>
void for_each_lane(const Warp& warp, const Instruction& instruction, Mask mask, Action act) {
    const Access access(warp, instruction, mask);
    Block& block = *warp.block;
    for (; mask; mask &= mask - 1) {
        const int lane = std::countr_zero(mask);
        const uint64_t address = access.addresses[lane];
        const Stamp self = block.stamp_of(warp.first_thread + lane);
        if (address & (access.size - 1))
            fail("misaligned: ", access.size, " bytes at offset ", address % (1 << Program::SHARED_WINDOW_BITS));
        act(lane, (SPACE == Space::GLOBAL ? claim_global<KIND> : claim_shared<KIND>)(block, address, access.size, self));
    }
    if (block.counts) (SPACE == Space::GLOBAL ? count_global : count_shared)(access, KIND, *block.counts);
}

template <Space SPACE, class T>
void load(const Warp& warp, const Instruction& instruction, Mask mask) {
    for_each_lane<SPACE, Kind::LOAD>(warp, instruction, mask, [&](int lane, const std::byte* bytes) {
        for (int k = 0; k < instruction.elements; ++k) {
            T value;
            std::memcpy(&value, bytes + k * sizeof(T), sizeof(T));
            auto [row, is_wide] = instruction.operands[k + 1];
            warp.rows[row][lane] = uint32_t(value);
            if (is_wide) warp.rows[row + 1][lane] = uint32_t(uint64_t(value) >> 32);
        }
    });
}

template <Space SPACE, class T>
void store(const Warp& warp, const Instruction& instruction, Mask mask) {
    for_each_lane<SPACE, Kind::STORE>(warp, instruction, mask, [&](int lane, std::byte* bytes) {
        for (int k = 0; k < instruction.elements; ++k) {
            const Row* rows = warp.rows + instruction.operands[k + 1].row;
            T value = sizeof(T) == 8 ? rows[0][lane] | uint64_t(rows[1][lane]) << 32 : rows[0][lane];
            std::memcpy(bytes + k * sizeof(T), &value, sizeof(T));
        }
    });
}

template <Space SPACE, class T, class Combine, bool RETURNS>
void atomic(const Warp& warp, const Instruction& instruction, Mask mask) {
    for_each_lane<SPACE, Kind::ATOMIC>(warp, instruction, mask, [&](int lane, std::byte* bytes) {
        T old;
        std::memcpy(&old, bytes, sizeof(T));
        std::array<uint32_t, sizeof(T) / 4> words;
        for (size_t k = 0; k < words.size(); ++k) words[k] = warp.rows[instruction.operands[1 + RETURNS].row + k][lane];
        T value = Combine{}(old, std::bit_cast<T>(words));
        std::memcpy(bytes, &value, sizeof(T));
        words = std::bit_cast<decltype(words)>(old);
        for (size_t k = 0; RETURNS && k < words.size(); ++k) warp.rows[instruction.operands[1].row + k][lane] = words[k];
    });
}

struct Smaller {
    uint32_t operator()(uint32_t a, uint32_t b) const { return std::min(a, b); }
};

struct Larger {
    uint32_t operator()(uint32_t a, uint32_t b) const { return std::max(a, b); }
};

template <Space SPACE, bool RETURNS>
Handler atomic_handler(const Opcode& opcode, int width) {
    if (width == 8 && opcode.has("add") && opcode.has("u64")) return atomic<SPACE, uint64_t, std::plus<>, RETURNS>;
    if (width != 4) return nullptr;
    if (opcode.has("or")) return atomic<SPACE, uint32_t, std::bit_or<>, RETURNS>;
    if (opcode.has("min") && opcode.has("u32")) return atomic<SPACE, uint32_t, Smaller, RETURNS>;
    if (opcode.has("max") && opcode.has("u32")) return atomic<SPACE, uint32_t, Larger, RETURNS>;
    if (!opcode.has("add")) return nullptr;
    return opcode.has("f32") ? atomic<SPACE, float, std::plus<>, RETURNS> : atomic<SPACE, uint32_t, std::plus<>, RETURNS>;
}

template <Space SPACE>
Handler handler_in(const Opcode& opcode, int width) {
    if (opcode.name() == "atom") return atomic_handler<SPACE, true>(opcode, width);
    if (opcode.name() == "red") return atomic_handler<SPACE, false>(opcode, width);
    // Who wrote what is kept by the word, so narrower stores are not modelled.
    if (opcode.name() == "st") return width == 4 ? store<SPACE, uint32_t> : width == 8 ? store<SPACE, uint64_t> : nullptr;
    bool is_signed = opcode.type()[0] == 's';
    if (width == 1) return is_signed ? load<SPACE, int8_t> : load<SPACE, uint8_t>;
    if (width == 2) return is_signed ? load<SPACE, int16_t> : load<SPACE, uint16_t>;
    if (width == 4) return is_signed ? load<SPACE, int32_t> : load<SPACE, uint32_t>;
    return load<SPACE, uint64_t>;
}

}  // namespace

Handler access_handler(const Opcode& opcode, Instruction& instruction) {
    const std::string& name = opcode.name();
    if (name != "ld" && name != "st" && name != "atom" && name != "red") return nullptr;
    instruction.width = std::stoi(opcode.type().substr(1)) / 8;
    instruction.elements = opcode.has("v4") ? 4 : opcode.has("v2") ? 2 : 1;
    if (opcode.has("shared")) return handler_in<Space::SHARED>(opcode, instruction.width);
    return handler_in<Space::GLOBAL>(opcode, instruction.width);  // generic addresses too: cvta.shared is refused
}
