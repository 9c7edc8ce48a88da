// Device memory, with a record of who wrote each word, and pinned host memory.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "ordering.hpp"

// Names the thread that touched a word. Each stretch between two barriers of a block takes the next free stamps,
// so a comparison tells an earlier launch from an earlier block from an earlier stretch.
using Stamp = uint32_t;
constexpr Stamp UNWRITTEN = 0, BEFORE_LAUNCH = 1;

// Zeroed pages that cost nothing until they are touched.
class Pages {
   public:
    explicit Pages(size_t size, int file = -1);
    Pages(const Pages&) = delete;
    ~Pages() { munmap(data, size); }

    size_t size;
    std::byte* data;
};

struct Allocation {
    Allocation(size_t number, size_t size) : number(number), size(size), bytes(size), stamps(size + sizeof(Stamp)) {}
    Stamp* writers() const { return reinterpret_cast<Stamp*>(stamps.data); }
    std::string name() const { return text("buffer ", number, " (", size, " bytes)"); }

    size_t number, size;
    Pages bytes, stamps;
    History history;
    bool was_read = false, was_written = false;  // by the running kernel
};

// An address is `number << 40 | offset`. The host cannot use one, and no overrun lands in another buffer.
class DeviceMemory {
   public:
    static constexpr int OFFSET_BITS = 40;
    static uint64_t offset(uint64_t address) { return address & ((1ull << OFFSET_BITS) - 1); }

    uint64_t allocate(size_t size);
    void free(uint64_t address, const Clock& host);

    Allocation& holding(uint64_t address, size_t size) {
        size_t number = address >> OFFSET_BITS;
        if (number >= allocations.size() || !allocations[number] || offset(address) + size > allocations[number]->size)
            out_of_bounds(address, size);
        return *allocations[number];
    }

    // For copies and clears. Both check the bounds and the ordering.
    const std::byte* read(uint64_t address, size_t size, const Operation&, const Clock&);
    std::byte* write(uint64_t address, size_t size, const Operation&, const Clock&);

    // Called between launches, so that the stamps never run out.
    void recycle_stamps();

    std::vector<std::unique_ptr<Allocation>> allocations{1};
    size_t used = 0;
    Stamp next_stamp = BEFORE_LAUNCH + 1;

   private:
    [[noreturn]] void out_of_bounds(uint64_t address, size_t size) const;
};

// While a copy is not known to be over, the program's view of these pages is protected: it may not write the
// source of an upload, nor touch the target of a download. The emulator copies through a second view.
class Pinned {
   public:
    Pinned(size_t size, int file) : size(size), view(size, file), back_door_(size, file) {}
    bool holds(const void* address) const { return address >= view.data && address < view.data + size; }

    std::byte* begin_copy(const void* address, size_t count, const Operation&, const Clock&, bool is_download);
    void end_copies(const Clock& host);
    void unprotect() { protect(PROT_READ | PROT_WRITE); }
    bool is_busy() const { return !copies_.empty(); }

    size_t size;
    Pages view;

   private:
    struct Copy {
        Operation operation;
        bool is_download;
    };
    void protect(int access) { mprotect(view.data, size, access); }
    void protect_from_copies();

    Pages back_door_;
    History history_;
    std::vector<Copy> copies_;
};
