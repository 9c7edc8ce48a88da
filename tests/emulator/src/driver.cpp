// libcuda.so.1: the driver calls that cuda-python and numba-cuda make for us. cuda.h checks their signatures.
#include <cuda.h>
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <list>
#include <mutex>
#include <random>
#include <set>
#include <utility>

#include "machine.hpp"

struct CUctx_st {
    int device;
};

// A launch, with a copy of its parameters.
struct Node {
    CUfunction function;
    unsigned blocks, threads;
    std::vector<uint64_t> parameters;
};

struct CUgraph_st : std::vector<Node> {};
struct CUgraphExec_st : std::vector<Node> {};

struct CUstream_st {
    int number;
    Clock clock;
    CUgraph capture = nullptr;
};

struct CUevent_st {
    bool is_timed, is_recorded = false;
    Operation recording;
    Clock clock;
    std::chrono::steady_clock::time_point time;
};

struct CUfunc_st : Program {};

struct CUmod_st {
    CUfunc_st function;
};

namespace {

constexpr int FAULT_STATUS = 70;
constexpr int MAX_DEVICES = 8;

// Never destroyed: Python's finalisers still call the driver while the process ends.
struct State {
    std::mutex mutex;
    bool is_initialised = false;
    CUctx_st contexts[MAX_DEVICES];
    DeviceMemory memory;
    std::list<Pinned> pinned;
    std::set<CUstream> streams;
    std::set<CUevent> events;
    std::set<CUmodule> modules;
    std::set<CUgraph> graphs;
    std::set<CUgraphExec> executables;
    int streams_made = 0;
}& state = *new State;

thread_local CUcontext current = nullptr;
thread_local Clock host;  // what this thread has waited for
std::atomic<int> faults;
struct sigaction previous_action;

void report(const char* message) {
    dprintf(STDERR_FILENO, "emulator: %s\n", message);
    ++faults;
}

// Even a fault that the program ignores fails the command.
void exit_on_faults() {
    if (faults) _exit(FAULT_STATUS);
}

void on_protected_access(int, siginfo_t* info, void*) {
    for (Pinned& pinned : state.pinned) {
        if (!pinned.holds(info->si_addr)) continue;
        report("unordered: the host touches a pinned buffer without waiting for its copy");
        return pinned.unprotect();
    }
    sigaction(SIGSEGV, &previous_action, nullptr);  // a real crash, which now happens again
}

bool is_dry_run() { return setting("EMULATOR_DRY_RUN", 0); }
int architecture() { return setting("EMULATOR_SM", 90); }
int device_count() { return std::min<int>(setting("EMULATOR_DEVICES", 1), MAX_DEVICES); }
size_t memory_size() { return setting("EMULATOR_MEGABYTES", 16384) << 20; }

// Runs the body of a call that needs a context. The body returns nothing, or a result.
template <class Body>
CUresult call(Body body) {
    std::lock_guard lock(state.mutex);
    if (!state.is_initialised) return CUDA_ERROR_NOT_INITIALIZED;
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    try {
        if constexpr (std::is_void_v<decltype(body())>) return body(), CUDA_SUCCESS;
        else return body();
    } catch (const std::exception& fault) {
        report(fault.what());
        return CUDA_ERROR_LAUNCH_FAILED;
    }
}

template <class T>
T& live(const std::set<T*>& handles, T* handle) {
    if (!handles.contains(handle)) fail("a handle is stale, of the wrong kind, or the default stream");
    return *handle;
}

template <class T>
CUresult destroy(std::set<T*>& handles, T* handle) {
    return call([&] { delete &live(handles, handle), handles.erase(handle); });
}

template <class T>
CUresult answer(T* place, auto value) {
    *place = value;
    return CUDA_SUCCESS;
}

// Work that a thread enqueues comes after all that it has waited for.
Operation enqueue(CUstream stream, std::string name) {
    if (live(state.streams, stream).capture) fail("not modelled: the capture of ", name);
    stream->clock.merge(host);
    return stream->clock.begin(std::move(name), stream->number);
}

void wait_for(const Clock& clock) {
    host.merge(clock);
    for (Pinned& pinned : state.pinned) pinned.end_copies(host);
}

Pinned* find_pinned(const void* address) {
    auto found = std::ranges::find_if(state.pinned, [&](Pinned& pinned) { return pinned.holds(address); });
    return found == state.pinned.end() ? nullptr : &*found;
}

long dropped_barrier(const Program& program) {
    std::string choice = setting("EMULATOR_DROP_BARRIER");
    return choice.starts_with(program.name + ":") ? std::stol(choice.substr(program.name.size() + 1)) : -1;
}

void write_counts(const std::string& path, const Program& program, const Launch& launch) {
    const Counts& counts = *launch.counts;
    const std::pair<const char*, uint64_t> fields[] = {
        {"blocks", launch.blocks},
        {"threads", launch.threads},
        {"barriers", program.barriers},
        {"instructions", counts.instructions},
        {"copies", counts.copies},
        {"busiest_block", counts.busiest_block},
        {"global_bytes", counts.global_bytes},
        {"stored_bytes", counts.stored_bytes},
        {"distinct_bytes", counts.distinct_bytes},
        {"sectors", counts.sectors},
        {"global_atomics", counts.global_atomics},
        {"shared_atomics", counts.shared_atomics},
        {"shared_accesses", counts.shared_accesses},
        {"bank_conflicts", counts.bank_conflicts},
        {"wavefronts", counts.wavefronts},
    };
    std::string line = text("{\"kernel\": \"", program.name, "\"");
    for (auto [name, value] : fields) line += text(", \"", name, "\": ", value);
    std::ofstream(path, std::ios::app) << line << "}\n";
}

bool is_loaded(CUfunction function) {
    return std::ranges::any_of(state.modules, [&](CUmodule module) { return &module->function == function; });
}

void run_node(Node& node, CUstream stream) {
    if (!is_loaded(node.function)) fail("a graph's kernel has been unloaded");
    Operation operation = enqueue(stream, node.function->name);
    if (is_dry_run()) return;

    for (auto& allocation : state.memory.allocations)
        if (allocation) allocation->was_read = allocation->was_written = false;
    Counts counts;
    std::string path = setting("EMULATOR_COUNTS");
    std::vector<void*> parameters;
    for (uint64_t& value : node.parameters) parameters.push_back(&value);
    long dropped = dropped_barrier(*node.function);
    static std::mt19937 seeds(setting("EMULATOR_SEED", 0));  // so a step that is repeated gets other orders
    Launch launch{node.blocks, node.threads, parameters.data(), dropped, path.empty() ? nullptr : &counts, uint32_t(seeds())};
    run_kernel(*node.function, launch, state.memory);
    for (auto& allocation : state.memory.allocations)
        if (allocation && (allocation->was_read || allocation->was_written))
            allocation->history.add(operation, stream->clock, allocation->was_written, allocation->name());
    if (launch.counts) write_counts(path, *node.function, launch);
}

// cuda.core insists that many calls exist which it never makes. Each gets a function that knows its name.
constexpr size_t MAX_ABSENT = 1024;
std::vector<std::string> absent_names;

[[gnu::noinline]] CUresult refuse(size_t index) {
    report(text("not modelled: ", absent_names[index]).c_str());
    return CUDA_ERROR_NOT_SUPPORTED;
}

template <size_t... K>
void* absent_function(const char* name, std::index_sequence<K...>) {
    static constexpr CUresult (*functions[])() = {[] { return refuse(K); }...};
    size_t index = std::ranges::find(absent_names, name) - absent_names.begin();
    if (index == absent_names.size()) absent_names.push_back(name);
    return index < MAX_ABSENT ? reinterpret_cast<void*>(functions[index]) : nullptr;
}

}  // namespace

// For tests that provoke faults: how many there were since the last call. They no longer fail the command.
extern "C" int emulator_take_faults() { return faults.exchange(0); }

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
    if (version > setting("EMULATOR_DRIVER", CUDA_VERSION)) return *function = nullptr, CUDA_ERROR_INVALID_VALUE;
    // cuda.h renames most of the functions below, and the callers ask for the plain names.
    Dl_info self;
    dladdr(reinterpret_cast<void*>(report), &self);
    void* library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(library, text(name, "_v2").c_str());
    if (!*function) *function = dlsym(library, name);
    if (!*function) *function = absent_function(name, std::make_index_sequence<MAX_ABSENT>{});
    return status ? answer(status, CU_GET_PROC_ADDRESS_SUCCESS) : CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
    std::lock_guard lock(state.mutex);
    if (!device_count()) return CUDA_ERROR_NO_DEVICE;
    if (!std::exchange(state.is_initialised, true)) {
        struct sigaction action = {};
        action.sa_sigaction = on_protected_access;
        action.sa_flags = SA_SIGINFO;
        sigaction(SIGSEGV, &action, &previous_action);
        std::atexit(exit_on_faults);
    }
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return answer(version, setting("EMULATOR_DRIVER", CUDA_VERSION)); }
CUresult cuGetErrorName(CUresult, const char** name) { return answer(name, "CUDA_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** description) { return answer(description, "in the emulator"); }

CUresult cuDeviceGetCount(int* count) { return answer(count, device_count()); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return ordinal >= 0 && ordinal < device_count() ? answer(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice) {
    std::snprintf(name, room, "CPU emulator of a CUDA device");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return answer(uuid, CUuuid{{char(device + 1)}}); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return answer(value, architecture() / 10);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return answer(value, architecture() % 10);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    if (device < 0 || device >= device_count()) return CUDA_ERROR_INVALID_DEVICE;
    state.contexts[device].device = device;
    return answer(context, &state.contexts[device]);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return answer(&current, context); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current); }
CUresult cuCtxGetDevice(CUdevice* device) { return call([&] { *device = current->device; }); }

CUresult cuCtxSynchronize() {
    return call([&] {
        for (CUstream stream : state.streams) wait_for(stream->clock);
    });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return call([&] { *total = memory_size(), *free = *total - state.memory.used; });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    return call([&] {
        if (!size) return CUDA_ERROR_INVALID_VALUE;
        if (state.memory.used + size > memory_size()) return CUDA_ERROR_OUT_OF_MEMORY;
        return answer(address, state.memory.allocate(size));
    });
}

CUresult cuMemFree(CUdeviceptr address) { return call([&] { state.memory.free(address, host); }); }

CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
    return call([&] {
        int file = memfd_create("pinned", MFD_CLOEXEC);
        if (file < 0 || ftruncate(file, size)) fail("the host cannot pin ", size, " bytes");
        *address = state.pinned.emplace_back(size, file).view.data;
        close(file);
    });
}

CUresult cuMemFreeHost(void* address) {
    return call([&] {
        Pinned* pinned = find_pinned(address);
        if (!pinned || pinned->view.data != address) fail("a free of host memory that is not a pinned buffer");
        if (pinned->is_busy()) fail("unordered: a free of a pinned buffer whose copy is not known to be over");
        state.pinned.remove_if([&](Pinned& other) { return &other == pinned; });
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
    return call([&] {
        Operation upload = enqueue(stream, "an upload");
        Pinned* pinned = find_pinned(source);
        if (pinned && is_dry_run()) return;
        if (pinned) source = pinned->begin_copy(source, size, upload, stream->clock, false);
        std::memcpy(state.memory.write(target, size, upload, stream->clock), source, size);
    });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
    return call([&] {
        Operation download = enqueue(stream, "a download");
        if (is_dry_run()) return void(std::memset(target, 0, size));
        const std::byte* bytes = state.memory.read(source, size, download, stream->clock);
        if (Pinned* pinned = find_pinned(target)) target = pinned->begin_copy(target, size, download, stream->clock, true);
        else wait_for(stream->clock);  // a download to ordinary memory blocks
        std::memcpy(target, bytes, size);
    });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    return call([&] {
        Operation copy = enqueue(stream, "a copy");
        if (is_dry_run()) return;
        const std::byte* bytes = state.memory.read(source, size, copy, stream->clock);
        std::memmove(state.memory.write(target, size, copy, stream->clock), bytes, size);
    });
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
    return call([&] {
        Operation clear = enqueue(stream, "a clear");
        if (target % 4) fail("misaligned: a clear of words");
        if (is_dry_run()) return;
        std::fill_n(reinterpret_cast<unsigned*>(state.memory.write(target, 4 * count, clear, stream->clock)), count, value);
    });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    return call([&] { state.streams.insert(*stream = new CUstream_st{++state.streams_made, {}}); });
}

CUresult cuStreamDestroy(CUstream stream) { return destroy(state.streams, stream); }
CUresult cuStreamSynchronize(CUstream stream) { return call([&] { wait_for(live(state.streams, stream).clock); }); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return call([&] { live(state.streams, stream).clock.merge(live(state.events, event).clock); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return call([&] { state.events.insert(*event = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING)}); });
}

CUresult cuEventDestroy(CUevent event) { return destroy(state.events, event); }
CUresult cuEventSynchronize(CUevent event) { return call([&] { wait_for(live(state.events, event).clock); }); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return call([&] {
        live(state.events, event).recording = enqueue(stream, "an event");
        event->is_recorded = true;
        event->clock = stream->clock;
        event->time = std::chrono::steady_clock::now();
    });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return call([&] {
        for (CUevent event : {start, end}) {
            if (!live(state.events, event).is_timed || !event->is_recorded) return CUDA_ERROR_INVALID_HANDLE;
            if (!host.covers(event->recording)) fail("unordered: the host reads an event's time without waiting for it");
        }
        return answer(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
    });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return call([&] {
        Program program = parse_cubin(image);
        if (program.architecture / 10 != architecture() / 10 || program.architecture > architecture())
            return CUDA_ERROR_NO_BINARY_FOR_GPU;
        state.modules.insert(*module = new CUmod_st{{std::move(program)}});
        return CUDA_SUCCESS;
    });
}

CUresult cuModuleUnload(CUmodule module) { return destroy(state.modules, module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    return call([&] {
        return live(state.modules, module).function.entry == name ? answer(function, &module->function)
                                                                  : CUDA_ERROR_NOT_FOUND;
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned dynamic_shared, CUstream stream,
                        void** parameters, void** extra) {
    return call([&] {
        if (!is_loaded(function)) return CUDA_ERROR_INVALID_HANDLE;
        if (!blocks || !threads || threads > function->max_threads) return CUDA_ERROR_INVALID_VALUE;
        if (blocks_y * blocks_z * threads_y * threads_z != 1 || dynamic_shared || extra)
            fail("only one-dimensional launches with static shared memory are modelled");
        Node node{function, blocks, threads, std::vector<uint64_t>(function->parameters.size())};
        for (size_t k = 0; k < node.parameters.size(); ++k)
            std::memcpy(&node.parameters[k], parameters[k], function->parameters[k].size);
        if (CUgraph capture = live(state.streams, stream).capture) capture->push_back(std::move(node));
        else run_node(node, stream);
        return CUDA_SUCCESS;
    });
}

// A graph is a chain of launches, captured from one stream.
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    return call([&] {
        if (live(state.streams, stream).capture) return CUDA_ERROR_ILLEGAL_STATE;
        state.graphs.insert(stream->capture = new CUgraph_st);
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    return call([&] {
        *graph = std::exchange(live(state.streams, stream).capture, nullptr);
        return *graph ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_STATE;
    });
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    return call([&] { state.executables.insert(*executable = new CUgraphExec_st{live(state.graphs, graph)}); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return call([&] {
        for (Node& node : live(state.executables, executable)) run_node(node, stream);
    });
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(state.graphs, graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(state.executables, executable); }
