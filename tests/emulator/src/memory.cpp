#include "memory.hpp"

#include <span>

Pages::Pages(size_t size, int file) : size(size) {
    int sharing = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing, file, 0);
    if (mapped == MAP_FAILED) fail("the host cannot map ", size, " bytes");
    madvise(mapped, size, MADV_HUGEPAGE);
    data = static_cast<std::byte*>(mapped);
}

uint64_t DeviceMemory::allocate(size_t size) {
    allocations.push_back(std::make_unique<Allocation>(allocations.size(), size));
    used += size;
    return allocations.back()->number << OFFSET_BITS;
}

void DeviceMemory::free(uint64_t address, const Clock& host) {
    Allocation& allocation = holding(address, 0);
    if (offset(address)) fail("a free of the middle of ", allocation.name());
    if (!allocation.history.is_over_by(host)) fail("unordered: a free of ", allocation.name(), ", which is in use");
    used -= allocation.size;
    allocations[allocation.number].reset();
}

void DeviceMemory::out_of_bounds(uint64_t address, size_t size) const {
    // An index just below 0 shows as a huge offset into the buffer before.
    size_t number = address >> OFFSET_BITS;
    if (number < allocations.size() && allocations[number])
        fail("out of bounds: ", size, " bytes at offset ", offset(address), " of ", allocations[number]->name());
    fail("out of bounds: ", size, " bytes at ", reinterpret_cast<void*>(address), ", which is not device memory");
}

static std::span<Stamp> writers_of(const Allocation& allocation, uint64_t offset, size_t size) {
    return {allocation.writers() + offset / 4, allocation.writers() + (offset + size + 3) / 4};
}

const std::byte* DeviceMemory::read(uint64_t address, size_t size, const Operation& operation, const Clock& clock) {
    Allocation& allocation = holding(address, size);
    allocation.history.add(operation, clock, false, allocation.name());
    auto writers = writers_of(allocation, offset(address), size);
    if (auto found = std::ranges::find(writers, UNWRITTEN); found != writers.end())
        fail("unwritten: ", operation.name, " reads offset ", 4 * (&*found - allocation.writers()), " of ",
             allocation.name());
    return allocation.bytes.data + offset(address);
}

std::byte* DeviceMemory::write(uint64_t address, size_t size, const Operation& operation, const Clock& clock) {
    Allocation& allocation = holding(address, size);
    allocation.history.add(operation, clock, true, allocation.name());
    std::ranges::fill(writers_of(allocation, offset(address), size), BEFORE_LAUNCH);
    return allocation.bytes.data + offset(address);
}

void DeviceMemory::recycle_stamps() {
    if (next_stamp < 1u << 31) return;
    for (auto& allocation : allocations)
        if (allocation)
            for (Stamp& writer : writers_of(*allocation, 0, allocation->size)) writer = std::min(writer, BEFORE_LAUNCH);
    next_stamp = BEFORE_LAUNCH + 1;
}

std::byte* Pinned::begin_copy(const void* address, size_t count, const Operation& operation, const Clock& clock,
                              bool is_download) {
    size_t offset = static_cast<const std::byte*>(address) - view.data;
    if (offset + count > size) fail("out of bounds: ", count, " bytes at offset ", offset, " of a pinned buffer");
    history_.add(operation, clock, is_download, "a pinned buffer");
    copies_.push_back({operation, is_download});
    protect_from_copies();
    return back_door_.data + offset;
}

void Pinned::end_copies(const Clock& host) {
    if (std::erase_if(copies_, [&](const Copy& copy) { return host.covers(copy.operation); })) protect_from_copies();
}

void Pinned::protect_from_copies() {
    if (copies_.empty()) return unprotect();
    protect(std::ranges::any_of(copies_, &Copy::is_download) ? PROT_NONE : PROT_READ);
}
