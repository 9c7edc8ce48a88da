#include <elf.h>

#include <algorithm>
#include <cfloat>
#include <cstring>
#include <map>
#include <string_view>

#include "fault.hpp"
#include "program.hpp"

bool Opcode::has(const std::string& modifier) const { return std::ranges::find(parts, modifier) != parts.end(); }

namespace {

using Words = std::vector<std::string>;

Words split(std::string_view line, std::string_view separators) {
    Words words;
    for (size_t at = 0; (at = line.find_first_not_of(separators, at)) != line.npos;) {
        size_t end = line.find_first_of(separators, at);
        words.emplace_back(line.substr(at, end - at));
        at = end;
    }
    return words;
}

std::string embedded_ptx(const char* image) {
    if (std::memcmp(image, ELFMAG, SELFMAG)) fail("only a cubin can be loaded");
    auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
    auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header.e_shoff);
    for (int k = 0; k < header.e_shnum; ++k) {
        std::string_view name = image + sections[header.e_shstrndx].sh_offset + sections[k].sh_name;
        if (!name.starts_with(".nv_debug_ptx_txt")) continue;
        std::string ptx(image + sections[k].sh_offset, sections[k].sh_size);
        std::ranges::replace(ptx, '\0', '\n');
        return ptx;
    }
    fail("the cubin carries no PTX; link it with -lineinfo");
}

// The last part of numba's `_ZN<length><name>...B<tag>`.
std::string short_name(const std::string& entry) {
    std::string name = entry;
    for (size_t at = 3, digits; entry.starts_with("_ZN") && at < entry.size() && std::isdigit(entry[at]);) {
        size_t length = std::stoul(entry.substr(at), &digits);
        name = entry.substr(at + digits, length);
        at += digits + length;
    }
    return name.substr(name.find_first_not_of('_'));
}

class Parser {
   public:
    Program parse(const std::string& ptx) {
        for (const std::string& line : split(ptx, "\n")) {
            std::string code = line.substr(0, line.find("//"));
            // The entry's own lines end without a semicolon. Inline PTX puts several statements on a line.
            for (const std::string& statement : split(code, ";")) add(statement);
        }
        if (program_.code.empty()) fail("the PTX holds no kernel");
        for (auto& [index, label] : branches_) program_.code[index].target = labels_.at(label);
        return std::move(program_);
    }

   private:
    void add(const std::string& statement) {
        Words words = split(statement, " \t,{}()[]");
        if (words.empty()) return;
        if (words[0][0] == '.') return declare(words);
        if (words[0].back() != ':') return decode(words, statement);
        labels_[words[0].substr(0, words[0].size() - 1)] = program_.code.size();
    }

    void declare(const Words& words) {
        auto has = [&](const char* word) { return std::ranges::find(words, word) != words.end(); };
        if (words[0] == ".maxntid") {
            program_.max_threads = std::stoi(words[1]);
        } else if (words[0] == ".reg") {
            for (size_t k = 2; k < words.size(); ++k) {
                std::string family = words[k].substr(0, words[k].find('<'));
                is_wide_[family] = words[1].ends_with("64");
            }
        } else if (words[0] == ".param") {
            uint32_t size = std::stoi(words[1].substr(2)) / 8;
            program_.parameters.push_back({(operands_[words.back()] = new_operand(true)).row, size});
        } else if (has(".entry")) {
            if (!program_.entry.empty()) fail("a module of several kernels is not modelled");
            program_.entry = words.back();
            program_.name = short_name(program_.entry);
        } else if (has(".shared") && !has(".extern")) {
            operands_[words[words.size() - 2]] = constant(program_.shared_sizes.size() << Program::SHARED_WINDOW_BITS);
            program_.shared_sizes.push_back(std::stoi(words.back()) * (std::stoi(words[words.size() - 3].substr(2)) / 8));
        } else if (has(".shared") || has(".local") || has(".func")) {
            fail("dynamic shared memory, local memory and calls are not modelled");
        }
    }

    void decode(Words words, const std::string& statement) {
        Instruction instruction;
        if (words[0][0] == '@') {
            instruction.is_guarded = true;
            instruction.guard_is_negated = words[0][1] == '!';
            instruction.guard = operand(words[0].substr(1 + instruction.guard_is_negated)).row;
            words.erase(words.begin());
        }
        Opcode opcode{split(words[0], ".")};
        words.erase(words.begin());
        if (opcode.name() == "bra") {
            instruction.flow = Flow::BRANCH;
            branches_[program_.code.size()] = words[0];
        } else if (opcode.name() == "ret" || opcode.name() == "exit") {
            instruction.flow = Flow::EXIT;
        } else if (opcode.name().starts_with("bar") && opcode.has("sync") && words == Words{"0"}) {
            instruction.flow = Flow::BARRIER;
            instruction.target = program_.barriers++;
        } else {
            decode_operation(instruction, opcode, words, statement);
        }
        program_.code.push_back(instruction);
        program_.source.push_back(statement.substr(statement.find_first_not_of(" \t{")));
    }

    void decode_operation(Instruction& instruction, Opcode opcode, Words words, const std::string& statement) {
        if (opcode.name() == "cvta" && opcode.has("global")) opcode = {{"mov", "u64"}};
        if (opcode.name() == "ld" && opcode.has("param"))
            opcode = {{"mov", operand(words[0]).is_wide ? "u64" : "u32"}};
        instruction.is_copy = opcode.name() == "mov";
        instruction.smallest = opcode.has("ftz") ? FLT_MIN : 0;

        if ((instruction.run = access_handler(opcode, instruction))) {
            std::string address = split(statement.substr(statement.find('[')), "[]")[0];
            auto place = std::ranges::find(words, address);
            std::rotate(words.begin(), place, place + 1);
            Words terms = split(address, "+");
            words[0] = terms[0];
            instruction.offset = terms.size() > 1 ? std::stoi(terms[1]) : 0;
        } else if (instruction.is_copy && words.size() == 3 && (opcode.type() == "b64" || opcode.type() == "b32")) {
            bool unpacks = statement.rfind('{') < statement.find(',');
            instruction.run = packing_handler(opcode.type() == "b64", unpacks);
        } else if (!instruction.is_copy || words.size() == 2) {
            instruction.run = arithmetic_handler(opcode);
        }
        if (opcode.name() == "shfl") {
            instruction.flow = Flow::WHOLE_WARP;
            if (words[3] != "31" || words[4] != "-1") instruction.run = nullptr;
        }
        if (!instruction.run || words.size() > instruction.operands.size()) fail("not modelled: ", statement);
        std::ranges::transform(words, instruction.operands.begin(), [&](auto& word) { return operand(word); });
    }

    Operand operand(const std::string& word) {
        if (auto known = operands_.find(word); known != operands_.end()) return known->second;
        if (word.starts_with("0f")) return constant(std::stoul(word.substr(2), nullptr, 16));
        if (std::isdigit(word[0]) || word[0] == '-') return constant(std::stoull(word, nullptr, 0));
        if (word == "_") return operands_[word] = new_operand(false);
        auto family = is_wide_.find(word);
        if (family == is_wide_.end()) family = is_wide_.find(word.substr(0, word.find_last_not_of("0123456789") + 1));
        if (family == is_wide_.end()) fail("not modelled: the operand ", word);
        return operands_[word] = new_operand(family->second);
    }

    Operand constant(uint64_t value) {
        auto [place, is_new] = constants_.try_emplace(value);
        if (is_new) program_.constants.push_back({(place->second = new_operand(true)).row, value});
        return place->second;
    }

    Operand new_operand(bool is_wide) {
        Operand operand{program_.rows, is_wide};
        program_.rows += 1 + is_wide;
        return operand;
    }

    Program program_;
    std::map<std::string, Operand> operands_{
        {"%tid.x", {Program::THREAD}},    {"%ctaid.x", {Program::BLOCK}}, {"%ntid.x", {Program::THREADS}},
        {"%nctaid.x", {Program::BLOCKS}}, {"%laneid", {Program::LANE}},
    };
    std::map<uint64_t, Operand> constants_;
    std::map<std::string, bool> is_wide_;  // by register, or family of numbered registers
    std::map<std::string, uint32_t> labels_;
    std::map<uint32_t, std::string> branches_;
};

}  // namespace

Program parse_cubin(const void* image) {
    Program program = Parser().parse(embedded_ptx(static_cast<const char*>(image)));
    auto* header = static_cast<const Elf64_Ehdr*>(image);
    program.architecture = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF;
    return program;
}
