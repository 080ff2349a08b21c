// What the driver API's test programs share. They are written against CUDA 12.9's headers, and
// reach other versions of a function through cuGetProcAddress.
#pragma once

// Deprecated functions are tested too.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>

#include <initializer_list>

#include "check.h"
#include "common_ptx.h"

constexpr size_t KiB = 1024, MiB = 1024 * KiB;

// Set by start().
inline CUdevice device;
inline CUcontext context;
inline CUmodule module;
inline CUfunction affine;

inline CUfunction function_in(CUmodule owner, const char *name) {
    CUfunction function;
    CHECK(cuModuleGetFunction(&function, owner, name));
    return function;
}

inline CUmodule load(const char *ptx) {
    CUmodule loaded;
    CHECK(cuModuleLoadData(&loaded, ptx));
    return loaded;
}

inline void load_common_kernels() {
    module = load(common_ptx);
    affine = function_in(module, "affine");
}

// Makes the first device's primary context current, with the common kernels.
inline void start() {
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    load_common_kernels();
}

inline int attribute(CUdevice_attribute which, CUdevice of = device) {
    int value = -1;
    CHECK(cuDeviceGetAttribute(&value, which, of));
    return value;
}

// Skips the case on a device whose attribute CU_DEVICE_ATTRIBUTE_name is zero.
#define REQUIRE(name)                                                                              \
    (attribute(CU_DEVICE_ATTRIBUTE_##name) ? (void)0 : SKIP("the device lacks " #name))

// Skips a case in which the program and running work signal each other through host memory.
#define REQUIRE_LIVE_HOST_MEMORY() REQUIRE(CONCURRENT_MANAGED_ACCESS)

inline int device_count() {
    int count = -1;
    CHECK(cuDeviceGetCount(&count));
    return count;
}

inline CUcontext current_context() {
    CUcontext current;
    CHECK(cuCtxGetCurrent(&current));
    return current;
}

// The second device's primary context.
inline CUcontext second_context() {
    CUcontext second;
    if (device_count() < 2) SKIP("there is only one device");
    CHECK(cuDevicePrimaryCtxRetain(&second, 1));
    return second;
}

inline void *find_function(const char *name, int version, cuuint64_t flags = 0) {
    int newest;
    void *found = nullptr;
    CHECK(cuDriverGetVersion(&newest));
    if (version > newest) SKIP("the driver is too old");
    CHECK(cuGetProcAddress(name, &found, version, flags, nullptr));
    if (!found) FAIL("there is no %s in version %d", name, version);
    return found;
}

// Calls the form that a function had in a version of CUDA. The arguments' types must be exact.
template <class... Arguments>
CUresult call_version(const char *name, int version, Arguments... arguments) {
    return reinterpret_cast<CUresult (*)(Arguments...)>(find_function(name, version))(arguments...);
}

inline CUdeviceptr address_of(const volatile void *pointer) { return (CUdeviceptr)pointer; }

inline CUmemLocation on_device(CUdevice which = device) {
    return {CU_MEM_LOCATION_TYPE_DEVICE, which};
}

inline CUdeviceptr allocate(size_t size) {
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, size));
    return address;
}

// Zeroed pinned memory, which kernels reach at the same address.
template <class T = uint32_t> T *pinned(size_t count = 1) {
    void *memory;
    CHECK(cuMemHostAlloc(&memory, count * sizeof(T), CU_MEMHOSTALLOC_DEVICEMAP));
    return (T *)memset(memory, 0, count * sizeof(T));
}

template <class T = uint32_t> T *managed(size_t count = 1) {
    CUdeviceptr address;
    REQUIRE(MANAGED_MEMORY);
    CHECK(cuMemAllocManaged(&address, count * sizeof(T), CU_MEM_ATTACH_GLOBAL));
    return (T *)address;
}

inline CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    CUstream stream;
    CHECK(cuStreamCreate(&stream, flags));
    return stream;
}

inline CUevent new_event(unsigned flags = CU_EVENT_DEFAULT) {
    CUevent event;
    CHECK(cuEventCreate(&event, flags));
    return event;
}

// Returns once the bytes have arrived, which a plain copy from pageable memory does not promise.
inline void upload(CUdeviceptr to, const void *from, size_t size) {
    CHECK(cuMemcpyHtoD(to, from, size));
    CHECK(cuStreamSynchronize(nullptr));
}

template <class T = uint32_t> T value_at(CUdeviceptr address) {
    T value;
    CHECK(cuMemcpyDtoH(&value, address, sizeof value));
    return value;
}

inline CUdeviceptr new_word(uint32_t value) {
    CUdeviceptr word = allocate(sizeof value);
    upload(word, &value, sizeof value);
    return word;
}

// The word's value once the stream has finished.
inline uint32_t word_after(CUstream stream, CUdeviceptr word) {
    uint32_t value;
    CHECK(cuMemcpyDtoHAsync(&value, word, sizeof value, stream));
    CHECK(cuStreamSynchronize(stream));
    return value;
}

// The arguments of the kernel `affine`.
struct Affine {
    CUdeviceptr to, from;
    uint32_t count, factor, addend;
    void *pointers[5] = {&to, &from, &count, &factor, &addend};

    CUresult launch(CUstream stream, CUfunction function = affine) {
        unsigned block = count < 256 ? count : 256, grid = (count + block - 1) / block;
        return cuLaunchKernel(function, grid, 1, 1, block, 1, 1, 0, stream, pointers, nullptr);
    }
};

// Appends a decimal digit to a word, in stream order.
inline void append(CUstream stream, CUdeviceptr word, uint32_t digit, CUfunction with = affine) {
    CHECK(Affine{word, word, 1, 10, digit}.launch(stream, with));
}

inline CUresult launch_one(CUfunction function, CUstream stream, void **arguments = nullptr) {
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
}

// A seeded generator (SplitMix64).
struct Random {
    uint64_t state;

    uint64_t next() {
        uint64_t z = state += 0x9e3779b97f4a7c15;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
        z = (z ^ z >> 27) * 0x94d049bb133111eb;
        return z ^ z >> 31;
    }
    size_t below(size_t limit) { return next() % limit; }
};

// Pageable bytes: zeros, or noise that follows from a seed.
struct Bytes {
    uint8_t *data;
    size_t size;

    explicit Bytes(size_t length) : data((uint8_t *)calloc(length + 8, 1)), size(length) {}
    Bytes(size_t length, uint64_t seed) : Bytes(length) {
        Random random{seed};
        for (size_t at = 0; at < size; at += 8) *(uint64_t *)(data + at) = random.next();
    }
    Bytes(const Bytes &) = delete;
    ~Bytes() { free(data); }
};

// Device memory must hold these bytes.
#define EXPECT_ON_DEVICE(address, expected, length)                                                \
    do {                                                                                           \
        Bytes fetched(length);                                                                     \
        CHECK(cuMemcpyDtoH(fetched.data, address, length));                                        \
        EXPECT_BYTES(fetched.data, expected, length);                                              \
    } while (0)

// A count that threads and callbacks raise and wait for.
struct Signal {
    sem_t count;

    Signal() { sem_init(&count, 0, 0); }
    void raise() { sem_post(&count); }
    void wait() {
        while (sem_wait(&count) != 0) {}
    }
    bool take() { return sem_trywait(&count) == 0; }
};

// Holds a stream back, by a host function, until it is opened.
struct Gate {
    // Never freed, since the callback may still be leaving it when the case goes on.
    Signal *opened = new Signal;

    explicit Gate(CUstream stream) {
        CHECK(cuLaunchHostFunc(stream, [](void *signal) { ((Signal *)signal)->wait(); }, opened));
    }
    void open() { opened->raise(); }
};

// Runs a closure on a thread of its own, which is joined when this is destroyed.
template <class Body> struct Thread {
    Body body;
    pthread_t id;

    explicit Thread(Body closure) : body(closure) {
        auto run = [](void *self) -> void * { return ((Thread *)self)->body(), nullptr; };
        EXPECT_EQ(pthread_create(&id, nullptr, run, this), 0);
    }
    ~Thread() { pthread_join(id, nullptr); }
};

// Runs body(0) to body(count - 1) at once, each on its own thread.
template <class Body> void in_parallel(int count, Body body) {
    if (count == 0) return;
    Thread last([&] { body(count - 1); });
    in_parallel(count - 1, body);
}

// Gives work that is wrongly free to run the time to show it. Right work passes however long.
inline void linger() { usleep(20000); }

// Runs a closure in a child process, which exits with 0 when it returns.
template <class Body> pid_t spawn(Body body) {
    fflush(nullptr);
    pid_t child = fork();
    EXPECT(child >= 0);
    if (child > 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    body();
    exit(0);
}

// The child's exit status, or minus the signal that ended it. Its skip is the case's too.
inline int ending_of(pid_t child) {
    int status;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    if (WIFEXITED(status) && WEXITSTATUS(status) == CHECK_SKIPPED) SKIP("the child was skipped");
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}
