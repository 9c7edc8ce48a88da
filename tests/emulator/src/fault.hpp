// What the emulator reports, and the environment variables that steer it.
#pragma once

#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string>

// A mistake in the program under test, or something that the emulator does not model.
struct Fault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
    std::ostringstream out;
    (out << ... << parts);
    return out.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
    throw Fault(text(parts...));
}

// Read at each use, so that a test can change them as it goes.
inline std::string setting(const char* name) {
    const char* value = std::getenv(name);
    return value ? value : "";
}

inline long setting(const char* name, long fallback) {
    const char* value = std::getenv(name);
    return value && *value ? std::atol(value) : fallback;
}
