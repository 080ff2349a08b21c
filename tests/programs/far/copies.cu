// Copies between far memory, the program's own, and three devices that are on three nodes.

#include <thread>

#include "support.h"

constexpr int DEVICES = 3;

static std::vector<char *> every_place(size_t size) {
    std::vector<char *> places;
    for (int device = 0; device < DEVICES; device++) places.push_back(on_device(device, size));
    for (const char *node : {"FAR_1", "FAR_1", "FAR_2"}) places.push_back(on_node(node, size));
    places.push_back(static_cast<char *>(malloc(size)));
    CHECK(cudaMallocHost(&places.emplace_back(), size));
    return places;
}

// Each copy must change its own bytes, and neither neighbour.
static void copy_all_pairs(const std::vector<char *> &places, size_t size, cudaStream_t stream) {
    static unsigned seed = 0;
    for (char *from : places) {
        Bytes bytes = pattern(size, ++seed);
        put(from + 3, bytes);
        for (char *to : places) {
            if (to == from) continue;
            Bytes expected = bytes;
            expected.insert(expected.begin(), 1, '<');
            expected.push_back('>');
            put(to, {'<'});
            put(to + 1 + size, {'>'});
            CHECK(stream ? copy(to + 1, from + 3, size, stream) : copy(to + 1, from + 3, size));
            CHECK(cudaStreamSynchronize(stream));
            expect_at(to, expected);
        }
    }
}

CASE(blocking_copies_join_any_two_places) {
    constexpr size_t size = 2 * MIB + 5;
    copy_all_pairs(every_place(size + 3), size, nullptr);
}

CASE(queued_copies_join_any_two_places_on_any_nodes_stream) {
    constexpr size_t size = 40001;
    auto places = every_place(size + 3);
    for (int device = 0; device < DEVICES; device++) copy_all_pairs(places, size, stream_on(device));
}

CASE(a_long_copy_is_cut_alike_at_both_ends) {
    Bytes bytes = pattern(67 * MIB + 1, 1);
    char *first = on_node("FAR_1", bytes.size()), *second = on_node("FAR_2", bytes.size());
    char *here = on_device(0, bytes.size()), *there = on_device(1, bytes.size());
    put(first, bytes);
    CHECK(copy(second, first, bytes.size()));
    CHECK(copy(here, second, bytes.size(), nullptr));
    CHECK(copy(there, here, bytes.size(), nullptr));
    expect_at(there, bytes);
}

CASE(managed_and_registered_memory_are_ends_too) {
    Bytes bytes = pattern(100001, 1), registered(bytes.size());
    char *managed, *far = on_node("FAR_1", bytes.size());
    CHECK(cudaSetDevice(1));
    CHECK(cudaMallocManaged(&managed, bytes.size()));
    CHECK(cudaHostRegister(registered.data(), registered.size(), 0));
    CHECK(cudaMemsetAsync(managed, 7, bytes.size()));
    CHECK(copy(far, managed, bytes.size()));
    expect_at(far, Bytes(bytes.size(), 7));
    put(far, bytes);
    CHECK(copy(registered.data(), far, bytes.size()));
    EXPECT(registered == bytes);
}

// If a call blocked, the gate would never open. If a copy ran early, it would carry old bytes.
CASE(copies_wait_for_their_stream_and_do_not_block_the_caller) {
    constexpr size_t size = 9 * MIB;
    char *devices[DEVICES], *far = on_node("FAR_1", size), *last = on_node("FAR_2", size);
    for (int device = 0; device < DEVICES; device++) devices[device] = on_device(device, size);
    for (int home = 0; home < DEVICES; home++) {
        char *own = devices[home], *next = devices[(home + 1) % DEVICES], *third = devices[(home + 2) % DEVICES];
        cudaStream_t stream = stream_on(home);
        Gate gate(stream);
        CHECK(cudaMemsetAsync(own, home + 1, size, stream));
        CHECK(copy(next, own, size, stream));
        CHECK(cudaMemsetAsync(own, 0, size, stream));
        CHECK(copy(third, next, size, stream));
        CHECK(copy(far, third, size, stream));
        CHECK(copy(next, own, size, stream));
        CHECK(copy(next, far, size, stream));
        CHECK(copy(own, next, size, stream));
        CHECK(copy(last, own, size, stream));
        EXPECT_ERROR(cudaErrorNotReady, cudaStreamQuery(stream));
        expect_at(last, Bytes(size, char(home)));
        gate.open();
        CHECK(cudaStreamSynchronize(stream));
        expect_at(last, Bytes(size, char(home + 1)));
    }
}

CASE(a_held_stream_holds_up_no_other) {
    Bytes bytes = pattern(5 * MIB, 1);
    char *from = on_device(1, bytes.size()), *to = on_device(2, bytes.size()), *late = on_device(2, bytes.size());
    put(from, bytes);
    cudaStream_t held = stream_on(1), free = stream_on(1);
    Gate gate(held);
    CHECK(copy(late, from, bytes.size(), held));
    CHECK(copy(to, from, bytes.size(), free));
    CHECK(cudaStreamSynchronize(free));
    expect_at(to, bytes);
    gate.open();
    CHECK(cudaStreamSynchronize(held));
    expect_at(late, bytes);
}

CASE(threads_copy_both_ways_at_once) {
    std::vector<std::thread> threads;
    for (int index = 0; index < 4; index++) {
        threads.emplace_back([index] {
            constexpr size_t size = 300001;
            char *far = on_node(index % 2 ? "FAR_1" : "FAR_2", size);
            char *a = on_device(index % DEVICES, size), *b = on_device((index + 1) % DEVICES, size);
            cudaStream_t stream = stream_on(index % DEVICES);
            for (unsigned round = 0; round < 5; round++) {
                Bytes bytes = pattern(size, 10 * unsigned(index) + round);
                CHECK(copy(far, bytes.data(), size));
                CHECK(copy(a, far, size, stream));
                CHECK(copy(b, a, size, stream));
                CHECK(cudaMemsetAsync(a, 0, size, stream));
                CHECK(copy(a, b, size, stream));
                CHECK(cudaStreamSynchronize(stream));
                expect_at(a, bytes);
            }
        });
    }
    for (auto &thread : threads) thread.join();
}

CASE(rows_keep_their_pitches) {
    constexpr size_t width = 70001, height = 31, pitches[] = {width, 80000, 70016, 90001};
    char *far = on_node("FAR_1", pitches[1] * height);
    char *a = on_device(1, pitches[2] * height), *b = on_device(2, pitches[3] * height);
    Bytes bytes = pattern(width * height, 1), back(bytes.size());
    char *places[] = {bytes.data(), far, a, b, back.data()};
    for (size_t step = 0; step < 4; step++) {
        CHECK(cudaMemcpy2DAsync(places[step + 1], pitches[(step + 1) % 4], places[step], pitches[step], width, height,
                                cudaMemcpyDefault));
    }
    CHECK(cudaDeviceSynchronize());
    EXPECT(back == bytes);
    expect_at(far + width, Bytes(pitches[1] - width, 0));
}

CASE(freeing_waits_for_the_copy_that_reads_it) {
    Bytes bytes = pattern(MIB, 1);
    char *far = on_node("FAR_1", MIB), *device = on_device(1, MIB);
    put(far, bytes);
    cudaStream_t stream = stream_on(1);
    Gate gate(stream);
    CHECK(copy(device, far, MIB, stream));
    std::thread opener([&] {
        usleep(200000);
        gate.open();
    });
    CHECK(margayFarFree(far));
    opener.join();
    CHECK(cudaStreamSynchronize(stream));
    expect_at(device, bytes);
    expect_at(on_node("FAR_1", MIB), Bytes(MIB, 0));
}

CASE(far_memory_outlives_a_reset) {
    Bytes bytes = pattern(1000, 1);
    char *far = on_node("FAR_1", bytes.size());
    put(far, bytes);
    for (int round = 0; round < 2; round++) {
        char *a = on_device(2, bytes.size()), *b = on_device(1, bytes.size());
        CHECK(copy(a, far, bytes.size(), nullptr));
        CHECK(copy(b, a, bytes.size(), nullptr));
        expect_at(b, bytes);
        for (int device : {1, 2}) {
            CHECK(cudaSetDevice(device));
            CHECK(cudaDeviceReset());
        }
    }
}

CASE(misuse_is_refused_and_spoils_nothing) {
    void *pointer;
    char name[100], *far = on_node("FAR_1", 5000), *a = on_device(1, 4096), *b = on_device(2, 4096);
    char *freed = on_device(2, 4096);
    CHECK(cudaFree(freed));
    EXPECT_ERROR(cudaErrorInvalidValue, margayFarAlloc(&pointer, 0, nullptr));
    EXPECT_ERROR(cudaErrorInvalidValue, margayFarAlloc(nullptr, 1, nullptr));
    EXPECT_ERROR(cudaErrorMemoryAllocation, margayFarAlloc(&pointer, ~size_t{0}, nullptr));
    EXPECT_ERROR(cudaErrorInvalidValue, margayFarFree(far + 1));
    EXPECT_ERROR(cudaErrorInvalidValue, margayFarFree(a));
    EXPECT_ERROR(cudaErrorInvalidValue, margayFarGetNode(name, 4, far));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaFree(far));
    EXPECT_ERROR(cudaErrorNotSupported, cudaMemset(far, 0, 1));
    EXPECT_ERROR(cudaErrorInvalidValue, copy(a, far + 4990, 11));
    EXPECT_ERROR(cudaErrorInvalidValue, copy(a, far, 4097, nullptr));
    EXPECT_ERROR(cudaErrorInvalidValue, copy(far, freed, 1, nullptr));
    EXPECT_ERROR(cudaErrorInvalidValue, copy(freed, a, 1, nullptr));
    EXPECT_ERROR(cudaErrorInvalidValue, copy(a, b + 1, 4096, nullptr));
    CHECK(margayFarFree(nullptr));
    CHECK(margayFarGetNode(name, sizeof name, far + 4999));
    EXPECT(strstr(name, getenv("FAR_1")));

    cudaGraph_t graph;
    cudaStream_t stream = stream_on(1);
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_ERROR(cudaErrorNotSupported, copy(a, far, 1, stream));
    CHECK(cudaStreamEndCapture(stream, &graph));

    put(far, pattern(4096, 1));
    CHECK(copy(a, far, 4096));
    CHECK(copy(b, a, 4096));
    expect_at(b, pattern(4096, 1));
    CHECK(margayFarFree(far));
    EXPECT_ERROR(cudaErrorInvalidValue, margayFarFree(far));
    EXPECT_ERROR(cudaErrorInvalidValue, copy(a, far, 1));
}

__global__ void touch(char *byte) { *byte = 1; }

// The kernel faults on far memory. The other end must neither wait for ever nor seem to succeed.
static void fault_before_a_copy(bool is_source) {
    constexpr size_t size = 20 * MIB;
    char *far = on_node("FAR_1", 1), *faulty = on_device(1, size), *other = on_device(2, size);
    cudaStream_t stream = stream_on(1);
    Gate gate(stream);
    touch<<<1, 1, 0, stream>>>(far);
    CHECK(is_source ? copy(other, faulty, size, stream) : copy(faulty, other, size, stream));
    gate.open();
    CHECK(cudaSetDevice(2));
    EXPECT(cudaDeviceSynchronize() != cudaSuccess);
    EXPECT_ERROR(cudaErrorIllegalAddress, cudaStreamSynchronize(stream));
}

CASE(a_fault_at_the_source_releases_the_destination) { fault_before_a_copy(true); }

CASE(a_fault_at_the_destination_releases_the_source) { fault_before_a_copy(false); }

CASE(a_fault_at_the_source_fails_a_blocking_copy) {
    char *far = on_node("FAR_1", 1), *other = on_device(2, MIB), *faulty = on_device(1, MIB);
    touch<<<1, 1>>>(far);
    CHECK(cudaSetDevice(2));
    EXPECT(copy(other, faulty, MIB) != cudaSuccess);
}
