#include "machine.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

namespace {

// Lanes of a warp that are at the same instruction.
struct Path {
    uint32_t at;
    Mask lanes;
    bool is_waiting = false;  // for the other lanes, at a barrier or a shuffle
};

Mask guarded(const Warp& warp, const Instruction& instruction, Mask lanes) {
    Mask set = 0;
    for (int lane = 0; lane < LANES; ++lane) set |= Mask(warp.rows[instruction.guard][lane] != 0) << lane;
    return lanes & (instruction.guard_is_negated ? ~set : set);
}

class WarpRunner {
   public:
    WarpRunner(const Program& program, const Launch& launch, Block& block, uint32_t first_thread)
        : program_(program), launch_(launch), rows_(program.rows), warp_{&block, rows_.data(), first_thread} {
        auto fill = [&](uint32_t row, uint64_t value) {
            rows_[row].fill(uint32_t(value));
            rows_[row + 1].fill(uint32_t(value >> 32));
        };
        for (auto [row, value] : program.constants) fill(row, value);
        for (size_t k = 0; k < program.parameters.size(); ++k) {
            uint64_t value = 0;
            std::memcpy(&value, launch.parameters[k], program.parameters[k].size);
            fill(program.parameters[k].row, value);
        }
        rows_[Program::THREADS].fill(launch.threads);
        rows_[Program::BLOCKS].fill(launch.blocks);
        for (int lane = 0; lane < LANES; ++lane) {
            rows_[Program::LANE][lane] = lane;
            rows_[Program::THREAD][lane] = first_thread + lane;
        }
    }

    void start(uint32_t block) {
        rows_[Program::BLOCK].fill(block);
        uint32_t lanes = std::min<uint32_t>(LANES, launch_.threads - warp_.first_thread);
        paths_ = {{0, ALL_LANES >> (LANES - lanes)}};
    }

    // Returns the barrier's instruction, or -1 once every lane has left.
    long run_to_barrier(Counts& counts) {
        try {
            // The path that is furthest behind goes first, so that the lanes meet again as early as they can.
            for (auto path = next_path(); path != paths_.end(); path = next_path()) {
                Path running = *path;
                paths_.erase(path);
                follow(running, counts);
            }
            if (paths_.empty()) return -1;
            at_ = paths_[0].at;
            if (paths_.size() > 1 || program_.code[at_].flow != Flow::BARRIER)
                fail("divergent: only some of the warp's lanes arrive");
        } catch (const Fault& fault) {
            fail(fault.what(), ", in ", program_.name, " (block ", rows_[Program::BLOCK][0], ", warp ",
                 warp_.first_thread / LANES, ") at `", program_.source[at_], "`");
        }
        paths_[0] = {at_ + 1, paths_[0].lanes};
        return at_;
    }

   private:
    std::vector<Path>::iterator next_path() { return std::ranges::find(paths_, false, &Path::is_waiting); }

    void add(Path path) {
        if (!path.lanes) return;
        auto place = std::ranges::lower_bound(paths_, path.at, {}, &Path::at);
        if (place != paths_.end() && place->at == path.at) *place = {path.at, place->lanes | path.lanes, path.is_waiting};
        else paths_.insert(place, path);
    }

    // Runs a path until it splits, waits, ends or catches up with another.
    void follow(Path path, Counts& counts) {
        auto ahead = std::ranges::upper_bound(paths_, path.at, {}, &Path::at);
        const uint32_t meeting = ahead == paths_.end() ? program_.code.size() : ahead->at;
        for (at_ = path.at; at_ != meeting; ++at_) {
            const Instruction& instruction = program_.code[at_];
            Mask lanes = instruction.is_guarded ? guarded(warp_, instruction, path.lanes) : path.lanes;
            if (instruction.flow == Flow::WHOLE_WARP && lanes != ALL_LANES) return add({at_, path.lanes, true});
            ++counts.instructions;
            counts.copies += instruction.is_copy;
            if (!lanes) continue;
            if (instruction.run) {
                instruction.run(warp_, instruction, lanes);
            } else if (instruction.flow != Flow::BARRIER || instruction.target != launch_.dropped_barrier) {
                add({at_ + 1, path.lanes & ~lanes});
                if (instruction.flow == Flow::BRANCH) add({instruction.target, lanes});
                if (instruction.flow == Flow::BARRIER) add({at_, lanes, true});
                return;
            }
        }
        if (at_ < program_.code.size()) add({at_, path.lanes});
    }

    const Program& program_;
    const Launch& launch_;
    std::vector<Row> rows_;
    Warp warp_;
    std::vector<Path> paths_;  // in the order of the code
    uint32_t at_ = 0;
};

}  // namespace

void run_kernel(const Program& program, const Launch& launch, DeviceMemory& memory) {
    memory.recycle_stamps();
    Counts unwanted, &counts = launch.counts ? *launch.counts : unwanted;
    Block block{memory, launch.counts, launch.threads, {program.shared_sizes.begin(), program.shared_sizes.end()}};
    block.launch_start = memory.next_stamp;
    std::vector<std::unique_ptr<WarpRunner>> warps;
    for (uint32_t thread = 0; thread < launch.threads; thread += LANES)
        warps.push_back(std::make_unique<WarpRunner>(program, launch, block, thread));

    std::minstd_rand random(launch.seed);
    std::vector<uint32_t> numbers(launch.blocks);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::ranges::shuffle(numbers, random);
    for (uint32_t number : numbers) {
        uint64_t before = counts.instructions;
        block.block_start = memory.next_stamp;
        for (auto& warp : warps) warp->start(number);
        for (long barrier = 0; barrier >= 0;) {
            block.begin_stretch();
            barrier = -1;
            std::ranges::shuffle(warps, random);
            for (auto& warp : warps) {
                long reached = warp->run_to_barrier(counts);
                if (reached >= 0 && barrier >= 0 && reached != barrier)
                    fail("divergent: the warps of ", program.name, " wait at different barriers");
                barrier = std::max(barrier, reached);
            }
        }
        counts.busiest_block = std::max(counts.busiest_block, counts.instructions - before);
    }
}
