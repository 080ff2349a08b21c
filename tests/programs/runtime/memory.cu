// Allocations of every kind, what can be asked about them, and sharing them between processes.

#include "common.h"

#include <sys/socket.h>

__global__ void add_one(unsigned char *bytes, size_t size) {
    for (size_t at = threadIdx.x; at < size; at += blockDim.x) bytes[at]++;
}

static Bytes plus_one(Bytes bytes) {
    for (unsigned char &byte : bytes) byte++;
    return bytes;
}

static cudaPointerAttributes attributes_of(const void *pointer) {
    cudaPointerAttributes attributes;
    CHECK(cudaPointerGetAttributes(&attributes, pointer));
    return attributes;
}

static cudaMemPool_t new_pool(cudaMemAllocationHandleType shareable = cudaMemHandleTypeNone) {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.handleTypes = shareable;
    properties.location = device_location();
    cudaMemPool_t pool;
    CHECK(cudaMemPoolCreate(&pool, &properties));
    return pool;
}

static unsigned long long figure(cudaMemPool_t pool, cudaMemPoolAttr which) {
    unsigned long long value;
    CHECK(cudaMemPoolGetAttribute(pool, which, &value));
    return value;
}

CASE(an_allocation_is_aligned_counted_and_freed_once) {
    size_t free_bytes, total;
    char *pointer;
    CHECK(cudaMalloc(&pointer, 16 << 20));
    EXPECT_EQ((size_t)pointer % 256, 0);
    CHECK(cudaMemGetInfo(&free_bytes, &total));
    EXPECT(0 < free_bytes && free_bytes <= total - (16 << 20));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaFree(pointer + 256));
    CHECK(cudaFree(pointer));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaFree(pointer));
    EXPECT_ERROR(cudaErrorMemoryAllocation, cudaMalloc(&pointer, size_t(1) << 50));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMalloc((void **)nullptr, 16));
    CHECK(cudaMalloc(&pointer, 16));
}

CASE(nothing_is_allocated_as_null_and_null_is_freed) {
    void *pointer = &pointer;
    CHECK(cudaMalloc(&pointer, 0));
    EXPECT(!pointer);
    CHECK(cudaMallocHost(&pointer, 0));
    CHECK(cudaFree(nullptr));
    CHECK(cudaFreeHost(nullptr));
    CHECK(cudaFreeArray(nullptr));
    CHECK(cudaFreeAsync(nullptr, 0));
}

CASE(pointers_tell_what_they_are) {
    int last = device_count() - 1, local = 0, *managed;
    CHECK(cudaSetDevice(last));
    int *device = on_device(4), *host = pinned(4);
    CHECK(cudaMallocManaged(&managed, 16));

    cudaPointerAttributes found = attributes_of(device + 1);
    EXPECT(found.type == cudaMemoryTypeDevice && found.device == last);
    EXPECT(found.devicePointer == device + 1 && !found.hostPointer);
    found = attributes_of(host + 1);
    EXPECT(found.type == cudaMemoryTypeHost && found.device == last);
    EXPECT(found.devicePointer == host + 1 && found.hostPointer == host + 1);
    found = attributes_of(managed + 1);
    EXPECT(found.type == cudaMemoryTypeManaged);
    EXPECT(found.devicePointer == managed + 1 && found.hostPointer == managed + 1);
    EXPECT_EQ(attributes_of(&local).type, cudaMemoryTypeUnregistered);
}

CASE(kernels_reach_mapped_memory) {
    int *host, *device;
    unsigned flags;
    CHECK(cudaHostAlloc(&host, sizeof(int), cudaHostAllocMapped | cudaHostAllocPortable));
    CHECK(cudaHostGetFlags(&flags, host));
    EXPECT_EQ(flags, cudaHostAllocMapped | cudaHostAllocPortable);
    CHECK(cudaHostGetDevicePointer(&device, host, 0));
    *host = 1;
    append<<<1, 1>>>(device, 2);
    CHECK(cudaDeviceSynchronize());
    EXPECT_EQ(*host, 12);
    CHECK(cudaFreeHost(host));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaFreeHost(&flags));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaHostAlloc(&host, 4, 0x100));
}

CASE(any_range_of_bytes_can_be_registered) {
    Bytes bytes = pattern(10000), expected = bytes;
    unsigned char *start = &bytes[3], *device;
    CHECK(cudaHostRegister(start, 9001, cudaHostRegisterMapped));
    EXPECT_ERROR(cudaErrorHostMemoryAlreadyRegistered, cudaHostRegister(start + 1, 8, 0));
    CHECK(cudaHostGetDevicePointer(&device, start, 0));
    add_one<<<1, 64>>>(device, 9001);
    CHECK(cudaDeviceSynchronize());
    for (int at = 3; at < 9004; at++) expected[at]++;
    EXPECT(bytes == expected);
    CHECK(cudaHostUnregister(start));
    EXPECT_ERROR(cudaErrorHostMemoryNotRegistered, cudaHostUnregister(start));
}

CASE(system_calls_work_on_managed_memory) {
    const size_t size = 3 * 4096 + 5;
    Bytes bytes = pattern(size), result(size);
    unsigned char *managed;
    int ends[2];
    EXPECT(pipe(ends) == 0);
    CHECK(cudaMallocManaged(&managed, size));
    EXPECT_EQ(write(ends[1], bytes.data(), size), size);
    EXPECT_EQ(read(ends[0], managed, size), size);
    add_one<<<1, 64>>>(managed, size);
    CHECK(cudaDeviceSynchronize());
    EXPECT_EQ(write(ends[1], managed, size), size);
    EXPECT_EQ(read(ends[0], result.data(), size), size);
    EXPECT(result == plus_one(bytes));
    CHECK(cudaFree(managed));
}

CASE(managed_memory_attaches_to_a_stream) {
    int *managed;
    cudaStream_t stream = new_stream();
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMallocManaged(&managed, 4, 0));
    CHECK(cudaMallocManaged(&managed, sizeof(int), cudaMemAttachHost));
    *managed = 3;
    CHECK(cudaStreamAttachMemAsync(stream, managed, 0, cudaMemAttachSingle));
    append<<<1, 1, 0, stream>>>(managed, 4);
    CHECK(cudaStreamSynchronize(stream));
    EXPECT_EQ(*managed, 34);
    EXPECT_ERROR(cudaErrorInvalidValue,
                 cudaStreamAttachMemAsync(stream, on_device(), 0, cudaMemAttachSingle));
}

CASE(stream_ordered_memory_comes_from_the_devices_pool) {
    cudaMemPool_t initial, current, own = new_pool();
    CHECK(cudaDeviceGetDefaultMemPool(&initial, 0));
    CHECK(cudaDeviceGetMemPool(&current, 0));
    EXPECT_EQ(current, initial);
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemPoolDestroy(initial));
    CHECK(cudaDeviceSetMemPool(0, own));

    cudaStream_t stream = new_stream();
    int *number, *result = pinned();
    CHECK(cudaMallocAsync(&number, 4096, stream));
    CHECK(cudaMemsetAsync(number, 0, sizeof(int), stream));
    append<<<1, 1, 0, stream>>>(number, 6);
    CHECK(cudaMemcpyAsync(result, number, sizeof(int), cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    EXPECT(*result == 6 && figure(own, cudaMemPoolAttrUsedMemCurrent) >= 4096);
    CHECK(cudaFreeAsync(number, stream));
    CHECK(cudaStreamSynchronize(stream));
    EXPECT_EQ(figure(own, cudaMemPoolAttrUsedMemCurrent), 0);

    CHECK(cudaMemPoolDestroy(own));
    CHECK(cudaDeviceGetMemPool(&current, 0));
    EXPECT_EQ(current, initial);
}

CASE(a_pool_keeps_freed_memory_until_it_is_trimmed) {
    cudaMemPool_t pool = new_pool();
    unsigned long long threshold = 1ull << 30;
    CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    EXPECT_EQ(figure(pool, cudaMemPoolAttrReleaseThreshold), threshold);
    void *pointer;
    CHECK(cudaMallocFromPoolAsync(&pointer, 4 << 20, pool, 0));
    CHECK(cudaFreeAsync(pointer, 0));
    CHECK(cudaDeviceSynchronize());
    EXPECT(figure(pool, cudaMemPoolAttrReservedMemCurrent) >= 4 << 20);
    CHECK(cudaMemPoolTrimTo(pool, 0));
    EXPECT_EQ(figure(pool, cudaMemPoolAttrReservedMemCurrent), 0);
}

CASE(a_pool_is_opened_to_a_peer) {
    int can = 0;
    if (device_count() > 1) CHECK(cudaDeviceCanAccessPeer(&can, 1, 0));
    cudaMemPool_t pool = new_pool();
    cudaMemAccessDesc access = {device_location(can), cudaMemAccessFlagsProtReadWrite};
    cudaMemAccessFlags flags;
    CHECK(cudaMemPoolGetAccess(&flags, pool, &access.location));
    EXPECT_EQ(flags, can ? cudaMemAccessFlagsProtNone : cudaMemAccessFlagsProtReadWrite);
    CHECK(cudaMemPoolSetAccess(pool, &access, 1));
    CHECK(cudaMemPoolGetAccess(&flags, pool, &access.location));
    EXPECT_EQ(flags, cudaMemAccessFlagsProtReadWrite);
}

// One end of a socket between two processes, which carries a value and perhaps a descriptor.
struct Link {
    int socket;

    template <class T> void send(T value, int descriptor = STDIN_FILENO) {
        transfer(&value, sizeof value, descriptor, true);
    }
    template <class T> T receive(int *descriptor = nullptr) {
        T value;
        int received = transfer(&value, sizeof value, -1, false);
        if (descriptor) *descriptor = received;
        return value;
    }

  private:
    int transfer(void *data, size_t size, int descriptor, bool sending) {
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
        iovec vector = {data, size};
        msghdr message = {nullptr, 0, &vector, 1, control, sizeof control, 0};
        cmsghdr *header = CMSG_FIRSTHDR(&message);
        header->cmsg_len = CMSG_LEN(sizeof(int));
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
        if (descriptor == STDIN_FILENO) message.msg_controllen = 0;
        EXPECT_EQ(sending ? sendmsg(socket, &message, 0) : recvmsg(socket, &message, 0), size);
        memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
        return descriptor;
    }
};

// Runs two functions in two processes, neither of which has used CUDA yet.
static void in_two_processes(void (*owner)(Link), void (*borrower)(Link)) {
    int ends[2], status;
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid_t child = fork();
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) {
        borrower({ends[1]});
        exit(0);
    }
    owner({ends[0]});
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

CASE(memory_and_events_are_shared_with_another_process) {
    in_two_processes(
        [](Link link) {
            int *number = on_device();
            cudaEvent_t written = new_event(cudaEventInterprocess | cudaEventDisableTiming);
            cudaIpcMemHandle_t memory;
            cudaIpcEventHandle_t event;
            CHECK(cudaIpcGetMemHandle(&memory, number));
            CHECK(cudaIpcGetEventHandle(&event, written));
            append<<<1, 1>>>(number, 1);
            CHECK(cudaEventRecord(written));
            link.send(memory);
            link.send(event);
            link.receive<bool>();
            EXPECT_EQ(fetch(number), 12);
        },
        [](Link link) {
            int *number;
            cudaEvent_t written;
            CHECK(cudaIpcOpenMemHandle((void **)&number, link.receive<cudaIpcMemHandle_t>(),
                                       cudaIpcMemLazyEnablePeerAccess));
            CHECK(cudaIpcOpenEventHandle(&written, link.receive<cudaIpcEventHandle_t>()));
            CHECK(cudaStreamWaitEvent(0, written));
            append<<<1, 1>>>(number, 2);
            CHECK(cudaDeviceSynchronize());
            CHECK(cudaEventDestroy(written));
            CHECK(cudaIpcCloseMemHandle(number));
            link.send(true);
        });
}

CASE(a_pool_is_shared_with_another_process) {
    const cudaMemAllocationHandleType kind = cudaMemHandleTypePosixFileDescriptor;
    in_two_processes(
        [](Link link) {
            if (!(attribute(cudaDevAttrMemoryPoolSupportedHandleTypes) & kind))
                SKIP("pools cannot be shared");
            cudaMemPool_t pool = new_pool(kind);
            int *number, descriptor;
            cudaMemPoolPtrExportData exported;
            CHECK(cudaMallocFromPoolAsync(&number, sizeof(int), pool, 0));
            CHECK(cudaMemset(number, 0, sizeof(int)));
            append<<<1, 1>>>(number, 3);
            CHECK(cudaDeviceSynchronize());
            CHECK(cudaMemPoolExportToShareableHandle(&descriptor, pool, kind, 0));
            CHECK(cudaMemPoolExportPointer(&exported, number));
            link.send(exported, descriptor);
            link.receive<bool>();
            EXPECT_EQ(fetch(number), 34);
        },
        [](Link link) {
            if (!(attribute(cudaDevAttrMemoryPoolSupportedHandleTypes) & kind)) return;
            int *number, descriptor;
            cudaMemPoolPtrExportData exported = link.receive<cudaMemPoolPtrExportData>(&descriptor);
            cudaMemPool_t pool;
            cudaMemAccessDesc access = {device_location(), cudaMemAccessFlagsProtReadWrite};
            CHECK(cudaMemPoolImportFromShareableHandle(&pool, (void *)(size_t)descriptor, kind, 0));
            CHECK(cudaMemPoolSetAccess(pool, &access, 1));
            CHECK(cudaMemPoolImportPointer((void **)&number, pool, &exported));
            append<<<1, 1>>>(number, 4);
            CHECK(cudaFreeAsync(number, 0));
            CHECK(cudaDeviceSynchronize());
            link.send(true);
        });
}
