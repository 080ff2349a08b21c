// Memory of every kind that a copy can name.
#pragma once

#include "support.h"

enum Kind { PAGEABLE, PINNED, REGISTERED, MANAGED, DEVICE };
constexpr Kind KINDS[] = {PAGEABLE, PINNED, REGISTERED, MANAGED, DEVICE};
constexpr Kind HOST_KINDS[] = {PAGEABLE, PINNED, REGISTERED, MANAGED};
constexpr const char *KIND_NAMES[] = {"pageable", "pinned", "registered", "managed", "device"};

struct Buffer {
    Kind kind;
    size_t size;
    // For copies. It is the host's address, if the host has one.
    CUdeviceptr address = 0;

    Buffer(Kind of, size_t length) : kind(of), size(length) {
        switch (kind) {
        case PAGEABLE:
        case REGISTERED: address = address_of(malloc(size)); break;
        case PINNED: address = address_of(pinned<uint8_t>(size)); break;
        case MANAGED: address = address_of(managed<uint8_t>(size)); break;
        case DEVICE: address = allocate(size); break;
        }
        if (kind == REGISTERED)
            CHECK(cuMemHostRegister(host(), size, CU_MEMHOSTREGISTER_DEVICEMAP));
    }
    Buffer(const Buffer &) = delete;

    ~Buffer() {
        if (kind == REGISTERED) CHECK(cuMemHostUnregister(host()));
        if (kind == PAGEABLE || kind == REGISTERED) free(host());
        if (kind == PINNED) CHECK(cuMemFreeHost(host()));
        if (kind == MANAGED || kind == DEVICE) CHECK(cuMemFree(address));
    }

    uint8_t *host() const { return (uint8_t *)address; }

    // The address by which kernels reach it, which pageable memory lacks.
    CUdeviceptr for_kernels() const {
        CUdeviceptr mapped = address;
        if (kind == REGISTERED) CHECK(cuMemHostGetDevicePointer(&mapped, host(), 0));
        return mapped;
    }

    void write(const void *bytes) const {
        if (kind == DEVICE) upload(address, bytes, size);
        else memcpy(host(), bytes, size);
    }

    void read(void *bytes) const {
        if (kind == DEVICE) CHECK(cuMemcpyDtoH(bytes, address, size));
        else memcpy(bytes, host(), size);
    }

    // Fails, saying `after` what, unless it holds these bytes.
    void expect(const void *bytes, const char *after) const {
        char what[128];
        Bytes seen(size);
        read(seen.data);
        snprintf(what, sizeof what, "%s memory after %s", KIND_NAMES[kind], after);
        check_bytes(__FILE__, __LINE__, what, seen.data, bytes, size);
    }
};
