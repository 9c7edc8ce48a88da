// The instructions that touch registers only. Each is a function of one lane, which `lanewise` spreads over a warp.
// An approximate instruction always misses the exact result. A multiply is never fused with a later add.
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <type_traits>
#include <utility>

#include "program.hpp"

namespace {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

[[gnu::always_inline]] inline float flushed(float value, float smallest) {
    return std::fabs(value) < smallest ? std::copysign(0.0f, value) : value;
}

template <class T>
[[gnu::always_inline]] inline T get(const Row* rows, int lane, float smallest) {
    if constexpr (std::is_same_v<T, float>) return flushed(std::bit_cast<float>(rows[0][lane]), smallest);
    if constexpr (sizeof(T) == 8) return T(rows[0][lane] | u64(rows[1][lane]) << 32);
    return T(rows[0][lane]);
}

[[gnu::always_inline]] inline void put(Row& row, const Row& values, Mask mask) {
    if (mask == ALL_LANES) {
        row = values;
        return;
    }
    for (int lane = 0; lane < LANES; ++lane) {
        u32 keep = (mask >> lane & 1) - 1;
        row[lane] = (row[lane] & keep) | (values[lane] & ~keep);
    }
}

template <class Function, class Result, class... Arguments, size_t... K>
[[gnu::always_inline]] inline void spread(const Warp& warp, const Instruction& instruction, Mask mask,
                                          std::index_sequence<K...>) {
    const Row* sources[] = {warp.rows + instruction.operands[K + 1].row...};
    const float smallest = instruction.smallest;
    Row low, high;
    for (int lane = 0; lane < LANES; ++lane) {
        Result result = Function{}(get<Arguments>(sources[K], lane, smallest)...);
        if constexpr (std::is_same_v<Result, float>) low[lane] = std::bit_cast<u32>(flushed(result, smallest));
        else low[lane] = u32(result);
        if constexpr (sizeof(Result) == 8) high[lane] = u32(u64(result) >> 32);
    }
    put(warp.rows[instruction.operands[0].row], low, mask);
    if constexpr (sizeof(Result) == 8) put(warp.rows[instruction.operands[0].row + 1], high, mask);
}

template <class Result, class... Arguments, class Function>
Handler lanewise(Function) {
    return [](const Warp& warp, const Instruction& instruction, Mask mask) {
        spread<Function, Result, Arguments...>(warp, instruction, mask, std::index_sequence_for<Arguments...>{});
    };
}

// Calls `make` with a value of the integer type that PTX names so.
template <class Make>
Handler with_integer(const std::string& type, Make make) {
    if (type == "s16") return make(s16{});
    if (type == "s32") return make(s32{});
    if (type == "s64") return make(s64{});
    if (type == "u16" || type == "b16") return make(u16{});
    if (type == "u32" || type == "b32") return make(u32{});
    if (type == "u64" || type == "b64") return make(u64{});
    return nullptr;
}

template <class T>
Handler comparison(const std::string& test) {
    auto with = [](auto function) { return lanewise<bool, T, T>(function); };
    if (test == "eq") return with(std::equal_to<>{});
    if (test == "ne") return with([](T a, T b) { return (a < b) | (a > b); });
    if (test == "lt" || test == "lo") return with(std::less<>{});
    if (test == "le" || test == "ls") return with(std::less_equal<>{});
    if (test == "gt" || test == "hi") return with(std::greater<>{});
    if (test == "ge" || test == "hs") return with(std::greater_equal<>{});
    if constexpr (std::is_same_v<T, float>) {
        if (test == "neu") return with([](T a, T b) { return !(a == b); });
        if (test == "ltu") return with([](T a, T b) { return !(a >= b); });
        if (test == "leu") return with([](T a, T b) { return !(a > b); });
        if (test == "gtu") return with([](T a, T b) { return !(a <= b); });
        if (test == "geu") return with([](T a, T b) { return !(a < b); });
    }
    return nullptr;
}

// Results that do not depend on the sign. U is unsigned, so that everything wraps.
template <class U>
Handler wrapping(const Opcode& opcode) {
    using Promoted = decltype(U{} + 0u);
    constexpr u32 BITS = 8 * sizeof(U);
    const std::string& name = opcode.name();
    if (opcode.has("sat") || opcode.has("cc")) return nullptr;
    if (name == "mov") return lanewise<U, U>([](U a) { return a; });
    if (name == "not") return lanewise<U, U>(std::bit_not<>{});
    if (name == "neg") return lanewise<U, U>(std::negate<>{});
    if (name == "add") return lanewise<U, U, U>(std::plus<>{});
    if (name == "sub") return lanewise<U, U, U>(std::minus<>{});
    if (name == "and") return lanewise<U, U, U>(std::bit_and<>{});
    if (name == "or") return lanewise<U, U, U>(std::bit_or<>{});
    if (name == "xor") return lanewise<U, U, U>(std::bit_xor<>{});
    if (name == "mul" && opcode.has("lo")) return lanewise<U, U, U>([](Promoted a, U b) { return a * b; });
    if (name == "mad" && opcode.has("lo")) return lanewise<U, U, U, U>([](Promoted a, U b, U c) { return a * b + c; });
    if (name == "shl") return lanewise<U, U, u32>([](Promoted a, u32 n) { return n < BITS ? a << n % BITS : 0; });
    if (name == "selp") return lanewise<U, U, U, u32>([](U a, U b, u32 p) { return p ? a : b; });
    if (name == "popc") return lanewise<u32, U>([](U a) { return std::popcount(a); });
    if (name == "clz") return lanewise<u32, U>([](U a) { return std::countl_zero(a); });
    return nullptr;
}

template <class T>
Handler integer(const Opcode& opcode) {
    using U = std::make_unsigned_t<T>;
    using Wide = std::conditional_t<sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, s32, u32>,
                                    std::conditional_t<std::is_signed_v<T>, s64, u64>>;
    using Huge = std::conditional_t<sizeof(T) < 8, Wide, std::conditional_t<std::is_signed_v<T>, __int128, __uint128_t>>;
    constexpr u32 BITS = 8 * sizeof(T);
    const std::string& name = opcode.name();
    if (name == "setp") return opcode.parts.size() == 3 ? comparison<T>(opcode.parts[1]) : nullptr;
    if (name == "min") return lanewise<T, T, T>([](T a, T b) { return a < b ? a : b; });
    if (name == "max") return lanewise<T, T, T>([](T a, T b) { return a > b ? a : b; });
    if (name == "abs") return lanewise<T, T>([](T a) { return a < 0 ? T(0u - U(a)) : a; });
    // Lanes that are switched off divide too, by whatever they hold.
    if (name == "div") return lanewise<T, T, T>([](T a, T b) { return b ? T(Huge(a) / b) : T(-1); });
    if (name == "rem") return lanewise<T, T, T>([](T a, T b) { return b ? T(Huge(a) % b) : a; });
    if (name == "mul" && opcode.has("hi")) return lanewise<T, T, T>([](T a, T b) { return Huge(a) * b >> BITS; });
    if (name == "mul" && opcode.has("wide")) return lanewise<Wide, T, T>([](T a, T b) { return Wide(a) * b; });
    if (name == "mad" && opcode.has("wide"))
        return lanewise<Wide, T, T, Wide>([](T a, T b, Wide c) { return u64(Wide(a) * b) + c; });
    if (name == "shr")
        return lanewise<T, T, u32>([](T a, u32 n) { return n < BITS ? T(a >> n % BITS) : a < 0 ? T(-1) : T(0); });
    return wrapping<U>(opcode);
}

// Off by 1 to MOST units in the last place. As on a card, the same operands give the same error.
template <int MOST>
[[gnu::always_inline]] inline float approximated(float exact) {
    const u32 bits = std::bit_cast<u32>(exact), chance = bits * 0x9E3779B1u >> 30, error = 1 + (chance >> 1) % MOST;
    const bool is_ordinary = (bits >> 23 & 0xFF) - 2 < 252;  // not at zero, infinity or NaN
    return std::bit_cast<float>(bits + (is_ordinary ? chance & 1 ? error : -error : 0));
}

Handler approximate(const std::string& name) {
    if (name == "div") return lanewise<float, float, float>([](float a, float b) { return approximated<2>(a / b); });
    if (name == "rcp") return lanewise<float, float>([](float a) { return approximated<1>(1 / a); });
    if (name == "sqrt") return lanewise<float, float>([](float a) { return approximated<2>(std::sqrt(a)); });
    if (name == "lg2") return lanewise<float, float>([](float a) { return approximated<2>(std::log2(a)); });
    if (name == "ex2") return lanewise<float, float>([](float a) { return approximated<2>(std::exp2(a)); });
    return nullptr;
}

Handler floating(const Opcode& opcode) {
    const std::string& name = opcode.name();
    auto unary = [](auto function) { return lanewise<float, float>(function); };
    auto binary = [](auto function) { return lanewise<float, float, float>(function); };
    if (opcode.has("sat") || opcode.has("rz") || opcode.has("rm") || opcode.has("rp")) return nullptr;
    if (opcode.has("approx") || opcode.has("full")) return approximate(name);
    if (name == "mov" || name == "selp") return wrapping<u32>(opcode);
    if (name == "setp") return opcode.parts.size() == 3u + opcode.has("ftz") ? comparison<float>(opcode.parts[1]) : nullptr;
    if (name == "add") return binary(std::plus<>{});
    if (name == "sub") return binary(std::minus<>{});
    if (name == "mul") return binary(std::multiplies<>{});
    if (name == "div") return binary(std::divides<>{});
    // As on the card, a NaN loses against a number.
    if (name == "min") return binary([](float a, float b) { return (a < b) | (b != b) ? a : b; });
    if (name == "max") return binary([](float a, float b) { return (a > b) | (b != b) ? a : b; });
    if (name == "copysign") return binary([](float sign, float size) { return std::copysign(size, sign); });
    if (name == "neg") return unary(std::negate<>{});
    if (name == "abs") return unary([](float a) { return std::fabs(a); });
    if (name == "rcp") return unary([](float a) { return 1 / a; });
    if (name == "sqrt") return unary([](float a) { return std::sqrt(a); });
    if (name == "fma")
        return lanewise<float, float, float, float>([](float a, float b, float c) { return std::fma(a, b, c); });
    return nullptr;
}

// Without branches, so that the loop over the lanes is vectorized. Infinities are kept, and a NaN becomes one.
[[gnu::always_inline]] inline float from_float16(u32 bits) {
    const u32 size = bits & 0x7FFF;
    const float normal = std::bit_cast<float>((size << 13) + (size < 0x7C00 ? 112 << 23 : 224 << 23));
    return std::bit_cast<float>(std::bit_cast<u32>(size < 0x400 ? s32(size) * 0x1p-24f : normal) | (bits & 0x8000) << 16);
}

[[gnu::always_inline]] inline u32 to_float16(float value) {
    const u32 size = std::bit_cast<u32>(std::fabs(value));
    const u32 normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;  // to the nearest, ties to even
    const u32 subnormal = std::bit_cast<u32>(std::fabs(value) + 0.5f) - std::bit_cast<u32>(0.5f);
    return (size < 113 << 23 ? subnormal : std::min(normal, 0x7C00u)) | std::bit_cast<u32>(value) >> 31 << 15;
}

// float32 has more than twice the bits, so rounding the sum twice does no harm.
[[gnu::always_inline]] inline u32 add_float16s(u32 a, u32 b) {
    return to_float16(from_float16(a) + from_float16(b)) | to_float16(from_float16(a >> 16) + from_float16(b >> 16)) << 16;
}

Handler conversion(const Opcode& opcode) {
    const std::string &from = opcode.type(), &to = opcode.parts[opcode.parts.size() - 2];
    if (opcode.has("sat")) return nullptr;
    if (from == "f16" && to == "f32") return lanewise<float, u32>([](u32 a) { return from_float16(a); });
    if (from == "f32" && to == "f16" && opcode.has("rn")) return lanewise<u32, float>([](float a) { return to_float16(a); });
    if (from == "f32" && to == "s32" && opcode.has("rzi"))
        return lanewise<s32, float>([](float a) {
            return a != a ? 0 : a >= 0x1p31f ? std::numeric_limits<s32>::max() : s32(a < -0x1p31f ? -0x1p31f : a);
        });
    if (from == "f32" && to == "s64" && opcode.has("rzi"))
        return lanewise<s64, float>([](float a) {
            return a != a ? 0 : a >= 0x1p63f ? std::numeric_limits<s64>::max() : s64(a < -0x1p63f ? -0x1p63f : a);
        });
    auto convert = [&]<class From>(From) -> Handler {
        if (to == "f32") return opcode.has("rn") ? lanewise<float, From>([](From a) { return a; }) : nullptr;
        return with_integer(to, []<class To>(To) { return lanewise<To, From>([](From a) { return a; }); });
    };
    return from == "s8" ? convert(int8_t{}) : from == "u8" ? convert(uint8_t{}) : with_integer(from, convert);
}

Handler predicate(const std::string& name) {
    if (name == "mov") return lanewise<bool, u32>([](u32 a) { return a != 0; });
    if (name == "not") return lanewise<bool, u32>([](u32 a) { return a == 0; });
    return wrapping<u32>({{name, "b32"}});
}

template <class Half, class Byte, int FIRST_BYTE>
Handler dot_product() {
    return lanewise<u32, u32, u32, u32>([](u32 a, u32 b, u32 c) {
        return c + Half(a) * Byte(b >> 8 * FIRST_BYTE) + Half(a >> 16) * Byte(b >> (8 * FIRST_BYTE + 8));
    });
}

Handler bit_fields(const Opcode& opcode) {
    using Parts = std::vector<std::string>;
    if (opcode.parts == Parts{"dp2a", "lo", "u32", "s32"}) return dot_product<u16, int8_t, 0>();
    if (opcode.parts == Parts{"dp2a", "hi", "u32", "s32"}) return dot_product<u16, int8_t, 2>();
    if (opcode.parts == Parts{"dp2a", "lo", "s32", "s32"}) return dot_product<s16, int8_t, 0>();
    if (opcode.parts == Parts{"dp2a", "hi", "s32", "s32"}) return dot_product<s16, int8_t, 2>();
    if (opcode.parts == Parts{"dp2a", "lo", "u32", "u32"}) return dot_product<u16, uint8_t, 0>();
    if (opcode.parts == Parts{"dp4a", "u32", "u32"})
        return lanewise<u32, u32, u32, u32>([](u32 a, u32 b, u32 c) {
            auto product = [&](int shift) { return (a >> shift & 0xFF) * (b >> shift & 0xFF); };
            return c + product(0) + product(8) + product(16) + product(24);
        });
    if (opcode.parts == Parts{"add", "rn", "f16x2"})
        return lanewise<u32, u32, u32>([](u32 a, u32 b) { return add_float16s(a, b); });
    if (opcode.parts == Parts{"prmt", "b32"})
        return lanewise<u32, u32, u32, u32>([](u32 low, u32 high, u32 selector) {
            auto pick = [&](u32 digit) {
                u32 byte = (digit & 4 ? high : low) >> 8 * (digit & 3) & 0xFF;
                return digit & 8 ? (byte >> 7) * 0xFF : byte;
            };
            return pick(selector) | pick(selector >> 4) << 8 | pick(selector >> 8) << 16 | pick(selector >> 12) << 24;
        });
    if (opcode.parts == Parts{"brev", "b32"})
        return lanewise<u32, u32>([](u32 a) {
            a = (a & 0x55555555) << 1 | (a >> 1 & 0x55555555);
            a = (a & 0x33333333) << 2 | (a >> 2 & 0x33333333);
            return __builtin_bswap32((a & 0x0F0F0F0F) << 4 | (a >> 4 & 0x0F0F0F0F));
        });
    if (opcode.parts == Parts{"bfi", "b32"})
        return lanewise<u32, u32, u32, u32, u32>([](u32 field, u32 into, u32 start, u32 length) {
            u64 ones = (u64(1) << std::min(length & 0xFF, 32u)) - 1;
            start = std::min(start & 0xFF, 32u);
            return u32((into & ~(ones << start)) | (field & ones) << start);
        });
    if (opcode.parts == Parts{"bfe", "u32"})
        return lanewise<u32, u32, u32, u32>([](u64 a, uint8_t first, uint8_t count) {
            return a >> std::min<int>(first, 32) & ((1ull << std::min<int>(count, 32)) - 1);
        });
    if (opcode.parts == Parts{"bfi", "b64"})
        return lanewise<u64, u64, u64, u32, u32>([](u64 field, u64 into, uint8_t start, uint8_t length) {
            __uint128_t ones = (__uint128_t(1) << std::min<int>(length, 64)) - 1;
            int shift = std::min<int>(start, 64);
            return u64((into & ~(ones << shift)) | (field & ones) << shift);
        });
    if (opcode.parts == Parts{"bfe", "u64"})
        return lanewise<u64, u64, u32, u32>([](__uint128_t a, uint8_t first, uint8_t count) {
            return u64(a >> std::min<int>(first, 64) & ((__uint128_t(1) << std::min<int>(count, 64)) - 1));
        });
    if (opcode.parts == Parts{"shf", "l", "wrap", "b32"})
        return lanewise<u32, u32, u32, u32>([](u32 low, u64 high, u32 n) { return (high << 32 | low) << n % 32 >> 32; });
    if (opcode.parts == Parts{"shf", "r", "wrap", "b32"})
        return lanewise<u32, u32, u32, u32>([](u32 low, u64 high, u32 n) { return (high << 32 | low) >> n % 32; });
    if (opcode.parts == Parts{"shfl", "sync", "bfly", "b32"})
        return [](const Warp& warp, const Instruction& instruction, Mask) {
            const Row values = warp.rows[instruction.operands[1].row], distances = warp.rows[instruction.operands[2].row];
            for (int lane = 0; lane < LANES; ++lane)
                warp.rows[instruction.operands[0].row][lane] = values[(lane ^ distances[lane]) % LANES];
        };
    return nullptr;
}

}  // namespace

Handler arithmetic_handler(const Opcode& opcode) {
    if (Handler handler = bit_fields(opcode)) return handler;
    if (opcode.name() == "cvt") return conversion(opcode);
    if (opcode.type() == "pred") return predicate(opcode.name());
    if (opcode.type() == "f32") return floating(opcode);
    return with_integer(opcode.type(), [&]<class T>(T) { return integer<T>(opcode); });
}

Handler packing_handler(bool is_wide, bool unpacks) {
    if (!is_wide && !unpacks) return lanewise<u32, u16, u16>([](u16 low, u32 high) { return high << 16 | low; });
    if (!is_wide)
        return [](const Warp& warp, const Instruction& instruction, Mask mask) {
            Row low = warp.rows[instruction.operands[2].row], high;
            for (int lane = 0; lane < LANES; ++lane) high[lane] = low[lane] >> 16, low[lane] &= 0xFFFF;
            put(warp.rows[instruction.operands[0].row], low, mask);
            put(warp.rows[instruction.operands[1].row], high, mask);
        };
    if (!unpacks) return lanewise<u64, u32, u32>([](u32 low, u64 high) { return high << 32 | low; });
    return [](const Warp& warp, const Instruction& instruction, Mask mask) {
        for (int half : {0, 1})
            put(warp.rows[instruction.operands[half].row], warp.rows[instruction.operands[2].row + half], mask);
    };
}
