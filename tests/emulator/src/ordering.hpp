// Work runs at once, in the order of the calls, so a missing wait still gives the right numbers.
// Vector clocks find it instead: a clock says how many operations of each stream are known to be over.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

#include "fault.hpp"

struct Operation {
    std::string name;
    int stream = 0;
    uint64_t number = 0;  // within its stream, from 1
};

class Clock {
   public:
    bool covers(const Operation& operation) const {
        auto found = done_.find(operation.stream);
        return operation.number <= (found == done_.end() ? 0 : found->second);
    }

    void merge(const Clock& other) {
        for (auto [stream, count] : other.done_) done_[stream] = std::max(done_[stream], count);
    }

    Operation begin(std::string name, int stream) { return {std::move(name), stream, ++done_[stream]}; }

   private:
    std::map<int, uint64_t> done_;
};

// The operations on one buffer that a later one could collide with.
class History {
   public:
    void add(const Operation& operation, const Clock& clock, bool writes, const std::string& buffer) {
        auto require = [&](const Operation& earlier) {
            if (!clock.covers(earlier))
                fail("unordered: ", operation.name, " on stream ", operation.stream, writes ? " writes " : " reads ",
                     buffer, ", and no event orders it after ", earlier.name, " on stream ", earlier.stream);
        };
        require(write_);
        if (!writes) {
            reads_[operation.stream] = operation;
            return;
        }
        for (auto& [stream, read] : reads_) require(read);
        reads_.clear();
        write_ = operation;
    }

    bool is_over_by(const Clock& clock) const {
        return clock.covers(write_) && std::ranges::all_of(reads_, [&](auto& read) { return clock.covers(read.second); });
    }

   private:
    Operation write_;
    std::map<int, Operation> reads_;
};
