// Memory and events that two processes share.
#include <sys/socket.h>

#include "physical_memory.h"

constexpr auto DESCRIPTOR = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// One end of a socket between two processes.
struct Peer {
    int socket;

    template <class T> void send(const T &value) {
        EXPECT_EQ(write(socket, &value, sizeof value), sizeof value);
    }

    template <class T> T receive() {
        T value;
        EXPECT_EQ(read(socket, &value, sizeof value), sizeof value);
        return value;
    }

    void signal() { send('!'); }
    void wait() { receive<char>(); }

    // Sends a descriptor and closes it, or with -1 receives one.
    int pass(int descriptor = -1) {
        char byte = 0;
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
        iovec data = {&byte, 1};
        msghdr message = {nullptr, 0, &data, 1, control, sizeof control, 0};
        cmsghdr *header = CMSG_FIRSTHDR(&message);
        header->cmsg_len = CMSG_LEN(sizeof(int));
        header->cmsg_level = SOL_SOCKET, header->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
        EXPECT_EQ(descriptor < 0 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0), 1);
        if (descriptor >= 0) close(descriptor);
        memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
        return descriptor;
    }
};

// Runs the exporter here and the importer in a child, each with a context of its own.
template <class Exporter, class Importer>
static void between(Exporter exporter, Importer importer) {
    int ends[2];
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    pid_t child = spawn([&] {
        close(ends[0]);
        start();
        importer(Peer{ends[1]});
    });
    close(ends[1]);
    start();
    exporter(Peer{ends[0]});
    EXPECT_EQ(ending_of(child), 0);
}

// The word at `address` holds 1. The importer makes that 12, and the exporter 123.
static void importer_takes_turns(Peer exporter, CUdeviceptr address) {
    append(nullptr, address, 2);
    CHECK(cuCtxSynchronize());
    exporter.signal();
    exporter.wait();
    EXPECT_EQ(value_at(address), 123);
}

static void exporter_takes_turns(Peer importer, CUdeviceptr address) {
    importer.wait();
    append(nullptr, address, 3);
    EXPECT_EQ(value_at(address), 123);
    importer.signal();
}

static void set_to_one(CUdeviceptr address) {
    CHECK(cuMemsetD32(address, 1, 1));
    CHECK(cuCtxSynchronize());
}

CASE(a_legacy_handle_shares_an_allocation) {
    between(
        [](Peer importer) {
            CUipcMemHandle handle;
            allocate(100);
            CUdeviceptr memory = allocate(5000);
            set_to_one(memory + 4000);
            CHECK(cuIpcGetMemHandle(&handle, memory));
            importer.send(handle);
            exporter_takes_turns(importer, memory + 4000);
            EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuIpcGetMemHandle(&handle, address_of(&handle)));
        },
        [](Peer exporter) {
            const unsigned flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
            auto handle = exporter.receive<CUipcMemHandle>();
            CUdeviceptr memory, again;
            CHECK(cuIpcOpenMemHandle(&memory, handle, flags));
            CHECK(call_version("cuIpcOpenMemHandle", 4010, &again, handle, flags));
            EXPECT_EQ(again, memory);
            CHECK(cuIpcCloseMemHandle(again));
            importer_takes_turns(exporter, memory + 4000);
            CHECK(cuIpcCloseMemHandle(memory));
            EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoDAsync(memory, pinned(), 4, nullptr));
        });
}

CASE(a_shared_event_orders_two_processes) {
    between(
        [](Peer importer) {
            REQUIRE(IPC_EVENT_SUPPORTED);
            CUipcMemHandle memory;
            CUipcEventHandle handle;
            CUstream stream = new_stream();
            CUdeviceptr word = new_word(1);
            CUevent event = new_event(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
            CHECK(cuIpcGetMemHandle(&memory, word));
            CHECK(cuIpcGetEventHandle(&handle, event));
            importer.send(memory);
            importer.send(handle);
            importer.wait();
            Gate gate(stream);
            append(stream, word, 2);
            Thread opener([&] {
                usleep(200000);
                gate.open();
            });
            // A backlog keeps a layer that queues calls from passing the record on by chance.
            for (int i = 0; i < 1100; i++) CHECK(Affine{word, word, 1, 1, 0}.launch(stream));
            // The other process may rely on the record as soon as this call returns.
            CHECK(cuEventRecord(event, stream));
            importer.signal();
            importer.wait();
        },
        [](Peer exporter) {
            CUdeviceptr word;
            CUevent event;
            CUstream stream = new_stream();
            CHECK(cuIpcOpenMemHandle(&word, exporter.receive<CUipcMemHandle>(),
                                     CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
            CHECK(cuIpcOpenEventHandle(&event, exporter.receive<CUipcEventHandle>()));
            exporter.signal();
            exporter.wait();
            CHECK(cuStreamWaitEvent(stream, event, 0));
            append(stream, word, 3);
            EXPECT_EQ(word_after(stream, word), 123);
            CHECK(cuEventDestroy(event));
            exporter.signal();
        });
}

CASE(a_descriptor_shares_physical_memory) {
    between(
        [](Peer importer) {
            REQUIRE(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
            int descriptor;
            auto allocation = new_granule(DESCRIPTOR);
            CUdeviceptr memory = map_at(reserve(1), allocation);
            set_to_one(memory);
            CHECK(cuMemExportToShareableHandle(&descriptor, allocation, DESCRIPTOR, 0));
            importer.pass(descriptor);
            exporter_takes_turns(importer, memory);
            EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                         cuMemExportToShareableHandle(&descriptor, new_granule(), DESCRIPTOR, 0));
        },
        [](Peer exporter) {
            CUmemGenericAllocationHandle allocation;
            intptr_t descriptor = exporter.pass();
            CHECK(cuMemImportFromShareableHandle(&allocation, (void *)descriptor, DESCRIPTOR));
            close(descriptor);
            importer_takes_turns(exporter, map_at(reserve(1), allocation));
        });
}

CASE(a_descriptor_keeps_memory_alive_after_its_exporter_has_gone) {
    if (getenv("MARGAY_TEST_REMOTE")) SKIP("a remote GPU's descriptor ends with its exporter");
    int ends[2];
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    EXPECT_EQ(ending_of(spawn([&] {
                  start();
                  REQUIRE(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
                  int descriptor;
                  auto allocation = new_granule(DESCRIPTOR);
                  set_to_one(map_at(reserve(1), allocation));
                  CHECK(cuMemExportToShareableHandle(&descriptor, allocation, DESCRIPTOR, 0));
                  Peer{ends[0]}.pass(descriptor);
              })),
              0);
    start();
    CUmemGenericAllocationHandle allocation;
    intptr_t descriptor = Peer{ends[1]}.pass();
    CHECK(cuMemImportFromShareableHandle(&allocation, (void *)descriptor, DESCRIPTOR));
    EXPECT_EQ(value_at(map_at(reserve(1), allocation)), 1);
}

CASE(a_descriptor_shares_a_pool_and_then_its_allocations) {
    between(
        [](Peer importer) {
            if (!(attribute(CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES) & DESCRIPTOR))
                SKIP("the device's pools cannot be shared");
            CUmemoryPool pool;
            CUmemPoolProps properties = {};
            CUmemPoolPtrExportData handle;
            CUdeviceptr memory;
            int descriptor;
            properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.handleTypes = DESCRIPTOR;
            properties.location = on_device();
            CHECK(cuMemPoolCreate(&pool, &properties));
            CHECK(cuMemPoolExportToShareableHandle(&descriptor, pool, DESCRIPTOR, 0));
            importer.pass(descriptor);
            CHECK(cuMemAllocFromPoolAsync(&memory, 100, pool, nullptr));
            CHECK(cuMemAllocFromPoolAsync(&memory, 100, pool, nullptr));
            set_to_one(memory);
            CHECK(cuMemPoolExportPointer(&handle, memory));
            importer.send(handle);
            exporter_takes_turns(importer, memory);
        },
        [](Peer exporter) {
            CUmemoryPool pool;
            CUdeviceptr memory;
            CUmemAccessDesc access = {on_device(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
            intptr_t descriptor = exporter.pass();
            CHECK(cuMemPoolImportFromShareableHandle(&pool, (void *)descriptor, DESCRIPTOR, 0));
            CHECK(cuMemPoolSetAccess(pool, &access, 1));
            auto handle = exporter.receive<CUmemPoolPtrExportData>();
            CHECK(cuMemPoolImportPointer(&memory, pool, &handle));
            importer_takes_turns(exporter, memory);
            CHECK(cuMemFree(memory));
        });
}
