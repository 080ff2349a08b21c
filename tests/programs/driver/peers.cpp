// Two devices in one process.
#include "support.h"

static bool can_access(CUdevice from, CUdevice to) {
    int can = -1;
    CHECK(cuDeviceCanAccessPeer(&can, from, to));
    return can;
}

static CUdeviceptr allocate_in(CUcontext owner, size_t size) {
    CHECK(cuCtxPushCurrent(owner));
    CUdeviceptr memory = allocate(size);
    CHECK(cuCtxPopCurrent(nullptr));
    return memory;
}

CASE(the_link_describes_itself) {
    start();
    second_context();
    int supported = -1;
    EXPECT(!can_access(0, 0));
    CHECK(cuDeviceGetP2PAttribute(&supported, CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED, 0, 1));
    EXPECT_EQ(supported, can_access(0, 1));
    EXPECT_ERROR(
        CUDA_ERROR_INVALID_DEVICE,
        cuDeviceGetP2PAttribute(&supported, CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED, 0, 0));

    unsigned operation = 0, found = ~0u;
    CHECK(call_version("cuDeviceGetP2PAtomicCapabilities", 13000, &found, &operation, 1u, 0, 1));
    CHECK(
        cuDeviceGetP2PAttribute(&supported, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, 0, 1));
    EXPECT(found != ~0u && (found || !supported));
}

CASE(copies_cross_devices_without_peer_access) {
    start();
    CUcontext other = second_context();
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    Bytes source(MiB + 3, 1);
    CUdeviceptr near = allocate(source.size), back = allocate(source.size);
    CUdeviceptr far = allocate_in(other, source.size);
    upload(near, source.data, source.size);
    CHECK(cuMemcpyPeer(far, other, near, context, source.size));
    CHECK(cuMemcpyPeerAsync(back, context, far, other, source.size, stream));
    EXPECT_ON_DEVICE(back, source.data, source.size);
    CHECK(cuMemcpy(near, far + 3, MiB));
    EXPECT_ON_DEVICE(near, source.data + 3, MiB);

    CUcontext owner;
    CHECK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, far));
    EXPECT_EQ(owner, other);
}

CASE(a_kernel_reaches_a_peer_only_while_access_is_enabled) {
    start();
    CUcontext other = second_context();
    if (!can_access(0, 1)) SKIP("the devices are not peers");
    CUdeviceptr far = allocate_in(other, 4);
    EXPECT_ERROR(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED, cuCtxDisablePeerAccess(other));
    CHECK(cuCtxEnablePeerAccess(other, 0));
    EXPECT_ERROR(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, cuCtxEnablePeerAccess(other, 0));
    CHECK(Affine{far, new_word(1), 1, 10, 2}.launch(nullptr));
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(value_at(far), 12);
    CHECK(cuCtxDisablePeerAccess(other));
    append(nullptr, far, 3);
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuCtxSynchronize());
}

CASE(an_event_orders_streams_of_two_devices) {
    start();
    CUcontext other = second_context();
    CUdeviceptr word = address_of(pinned());
    CUstream first = new_stream();
    CUevent done = new_event();
    Gate gate(first);
    append(first, word, 1);
    CHECK(cuEventRecord(done, first));

    CHECK(cuCtxSetCurrent(other));
    CUstream second = new_stream();
    CUdevice owner;
    CHECK(cuStreamGetDevice(second, &owner));
    EXPECT_EQ(owner, 1);
    EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventRecord(done, second));
    CHECK(cuStreamWaitEvent(second, done, 0));
    append(second, word, 2, function_in(load(common_ptx), "affine"));
    linger();
    gate.open();
    EXPECT_EQ(word_after(second, word), 12);
}

CASE(a_pool_can_be_opened_to_a_peer) {
    start();
    CUcontext other = second_context();
    REQUIRE(MEMORY_POOLS_SUPPORTED);
    if (!can_access(1, 0)) SKIP("the devices are not peers");
    CUmemoryPool pool;
    CUdeviceptr word;
    CUmemAccess_flags access;
    CUmemAccessDesc peer = {on_device(1), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK(cuDeviceGetDefaultMemPool(&pool, device));
    CHECK(cuMemPoolGetAccess(&access, pool, &peer.location));
    EXPECT_EQ(access, CU_MEM_ACCESS_FLAGS_PROT_NONE);
    CHECK(cuMemPoolSetAccess(pool, &peer, 1));
    CHECK(cuMemAllocAsync(&word, 4, nullptr));
    CHECK(cuMemsetD32(word, 1, 1));
    CHECK(cuCtxSynchronize());

    CHECK(cuCtxSetCurrent(other));
    load_common_kernels();
    append(nullptr, word, 2);
    EXPECT_EQ(word_after(nullptr, word), 12);
}
