// Cases that each need nodes of their own, which the test that runs it describes.

#include "support.h"

static void signal_first_node(int signal) { EXPECT(kill(atoi(getenv("FAR_1_PROCESS")), signal) == 0); }

// ROUND_MIB go once from the program, through each kind of copy between nodes, and once back.
CASE(makes_a_round) {
    Bytes bytes = pattern(size_t(atoi(getenv("ROUND_MIB"))) * MIB, 1);
    size_t size = bytes.size();
    char *first = on_node("FAR_1", size), *second = on_node("FAR_2", size), *last = on_node("FAR_1", size);
    char *a = on_device(0, size), *b = on_device(1, size);
    put(first, bytes);
    CHECK(copy(second, first, size, nullptr));
    CHECK(copy(a, second, size, nullptr));
    CHECK(copy(b, a, size, nullptr));
    CHECK(copy(last, b, size, nullptr));
    expect_at(last, bytes);
}

// The first node gives it 3 MiB, and the second more.
CASE(fills_its_quota) {
    void *pointer;
    char name[100], *most = on_node("FAR_1", 2 * MIB);
    EXPECT_ERROR(cudaErrorMemoryAllocation, margayFarAlloc(&pointer, MIB + 1, getenv("FAR_1")));
    EXPECT(pointer == nullptr);
    on_node("FAR_1", MIB);
    CHECK(margayFarAlloc(&pointer, 1, nullptr));
    CHECK(margayFarGetNode(name, sizeof name, pointer));
    EXPECT(strstr(name, getenv("FAR_2")));
    CHECK(margayFarFree(most));
    on_node("FAR_1", 2 * MIB);
    // Whatever it holds must come back.
    raise(SIGKILL);
}

CASE(names_another_node) {
    void *pointer;
    EXPECT_ERROR(cudaErrorInvalidValue, margayFarAlloc(&pointer, 1, getenv("FAR_2")));
}

CASE(has_none) {
    void *pointer;
    EXPECT_ERROR(cudaErrorNotSupported, margayFarAlloc(&pointer, 1, nullptr));
}

CASE(loses_a_node) {
    Bytes bytes = pattern(MIB, 1), kept = pattern(MIB, 2), here = kept;
    char *lost = on_node("FAR_1", MIB), *other = on_node("FAR_2", MIB), *device = on_device(0, MIB);
    put(lost, bytes);
    CHECK(copy(device, lost, MIB));
    put(device, kept);
    put(other, kept);
    signal_first_node(SIGKILL);
    // Until the node is dead it may answer, but only with the right bytes.
    for (char byte = 0; copy(&byte, lost, 1) == cudaSuccess;) EXPECT_EQ(byte, bytes[0]);

    for (char *end : {here.data(), other, device}) {
        EXPECT_ERROR(cudaErrorDevicesUnavailable, copy(end, lost, MIB));
        EXPECT_ERROR(cudaErrorDevicesUnavailable, copy(end, lost, MIB, nullptr));
        EXPECT_ERROR(cudaErrorDevicesUnavailable, copy(lost, end, MIB));
        expect_at(end, kept);
    }
    CHECK(margayFarFree(lost));
    void *pointer;
    EXPECT_ERROR(cudaErrorMemoryAllocation, margayFarAlloc(&pointer, 1, getenv("FAR_1")));
    CHECK(margayFarAlloc(&pointer, 1, nullptr));
    CHECK(copy(device, other, MIB));
}

static void lose_under_a_queued_copy(int signal) {
    Bytes bytes = pattern(20 * MIB, 1);
    char *lost = on_node("FAR_1", bytes.size()), *other = on_node("FAR_2", 1), *device = on_device(0, bytes.size());
    put(other, {'x'});
    cudaStream_t stream = stream_on(0);
    Gate gate(stream);
    CHECK(copy(device, lost, bytes.size(), stream));
    signal_first_node(signal);
    // A thread of the node's could outrun the signal, but not after one has failed.
    for (char byte; signal == SIGKILL && copy(&byte, lost, 1) == cudaSuccess;) {}
    usleep(signal == SIGSTOP ? 500000 : 0);
    gate.open();
    EXPECT_ERROR(cudaErrorDevicesUnavailable, cudaStreamSynchronize(stream));
    EXPECT_ERROR(cudaErrorDevicesUnavailable, copy(bytes.data(), device, 1));
    CHECK(cudaDeviceReset());
    device = on_device(0, 1);
    CHECK(copy(device, other, 1));
    expect_at(device, {'x'});
}

CASE(loses_a_node_under_a_queued_copy) { lose_under_a_queued_copy(SIGKILL); }

CASE(has_a_node_freeze_under_a_queued_copy) { lose_under_a_queued_copy(SIGSTOP); }

// Each node of the pool lends 3 MiB.
CASE(takes_what_the_pool_has) {
    void *first, *second, *third;
    char names[2][100];
    CHECK(margayFarAlloc(&first, 2 * MIB, nullptr));
    CHECK(margayFarAlloc(&second, 2 * MIB, nullptr));
    CHECK(margayFarGetNode(names[0], sizeof names[0], first));
    CHECK(margayFarGetNode(names[1], sizeof names[1], second));
    EXPECT(strcmp(names[0], names[1]) != 0);
    EXPECT_ERROR(cudaErrorMemoryAllocation, margayFarAlloc(&third, 4 * MIB, nullptr));
    CHECK(margayFarAlloc(&third, MIB, names[1]));
    put(first, pattern(2 * MIB, 1));
    CHECK(copy(second, first, 2 * MIB));
    expect_at(second, pattern(2 * MIB, 1));
}
