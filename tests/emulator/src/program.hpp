// A kernel's PTX, decoded for a machine that runs a whole warp at a time.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

constexpr int LANES = 32;
using Mask = uint32_t;
constexpr Mask ALL_LANES = ~0u;

// 32 bits of each lane. A register, a constant or a parameter takes one row, or two if it has 64 bits.
struct alignas(64) Row : std::array<uint32_t, LANES> {};

struct Operand {
    uint32_t row = 0;
    bool is_wide = false;
};

struct Instruction;
struct Block;

// Who runs an instruction.
struct Warp {
    Block* block;
    Row* rows;
    uint32_t first_thread;
};

using Handler = void (*)(const Warp&, const Instruction&, Mask);

enum class Flow : uint8_t { NEXT, BRANCH, EXIT, BARRIER, WHOLE_WARP };

struct Instruction {
    Handler run = nullptr;
    Flow flow = Flow::NEXT;
    bool is_guarded = false, guard_is_negated = false;
    bool is_copy = false;  // a move or a parameter load, which ptxas nearly always folds away
    uint8_t width = 4, elements = 1;  // of a memory access
    uint32_t guard = 0;
    uint32_t target = 0;  // of a branch; for a barrier, its number in the kernel
    float smallest = 0;   // under .ftz, smaller magnitudes are flushed to zero
    int32_t offset = 0;   // of an address
    // In PTX's order, vectors flattened; but the address of a memory access is always first.
    std::array<Operand, 5> operands;
};

struct Program {
    struct Parameter {
        uint32_t row, size;
    };
    struct Constant {
        uint32_t row;
        uint64_t value;
    };
    // Each shared array is a window of its own, so that an overrun does not land in the next.
    static constexpr int SHARED_WINDOW_BITS = 20;
    // Rows that the machine fills in.
    enum Special : uint32_t { ZERO, THREAD, BLOCK, THREADS, BLOCKS, LANE, SPECIALS };

    std::string entry, name;
    std::vector<Instruction> code;
    std::vector<std::string> source;  // of each instruction
    std::vector<Parameter> parameters;
    std::vector<Constant> constants;
    std::vector<uint32_t> shared_sizes{0};  // by window
    uint32_t rows = SPECIALS, max_threads = 1024, barriers = 0;
    int architecture = 0;
};

// parse.cpp. The cubin must be linked with -lineinfo, which makes it carry its PTX.
Program parse_cubin(const void* image);

// An opcode, split at its dots.
struct Opcode {
    std::vector<std::string> parts;
    bool has(const std::string& modifier) const;
    const std::string& name() const { return parts.front(); }
    const std::string& type() const { return parts.back(); }
};

// arithmetic.cpp and access.cpp. Each returns null for what it does not know.
Handler arithmetic_handler(const Opcode&);
Handler packing_handler(bool is_wide, bool unpacks);
Handler access_handler(const Opcode&, Instruction&);
