// Copies and memsets of every shape, each compared with the same work on the host.

#include "common.h"

// Linear memory on the host, as slices of `height` rows of `pitch` bytes.
struct Model {
    size_t pitch, height;
    Bytes bytes;

    Model(size_t pitch, size_t height, size_t depth, unsigned seed)
        : pitch(pitch), height(height), bytes(pattern(pitch * height * depth, seed)) {}
    unsigned char *at(size_t x = 0, size_t y = 0, size_t z = 0) {
        return &bytes[(z * height + y) * pitch + x];
    }
    cudaPitchedPtr pitched(void *start) { return make_cudaPitchedPtr(start, pitch, pitch, height); }
    void copy(cudaPos to, Model &source, cudaPos from, cudaExtent extent) {
        for (size_t z = 0; z < extent.depth; z++)
            for (size_t y = 0; y < extent.height; y++)
                memcpy(at(to.x, to.y + y, to.z + z), source.at(from.x, from.y + y, from.z + z),
                       extent.width);
    }
    void fill(int value, cudaExtent extent) {
        for (size_t z = 0; z < extent.depth; z++)
            for (size_t y = 0; y < extent.height; y++) memset(at(0, y, z), value, extent.width);
    }
    void expect_on_device(const void *pointer) {
        EXPECT_BYTES(fetch_bytes(pointer, bytes.size()).data(), bytes.data(), bytes.size());
    }
};

// An array of 32-bit elements that holds a model's bytes.
static cudaArray_t array_of(Model &model) {
    cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    cudaArray_t array;
    CHECK(cudaMallocArray(&array, &format, model.pitch / 4, model.height));
    CHECK(cudaMemcpy2DToArray(array, 0, 0, model.at(), model.pitch, model.pitch, model.height,
                              cudaMemcpyHostToDevice));
    return array;
}

static void expect_in_array(cudaArray_t array, Model &model) {
    Bytes found(model.bytes.size());
    CHECK(cudaMemcpy2DFromArray(found.data(), model.pitch, array, 0, 0, model.pitch, model.height,
                                cudaMemcpyDeviceToHost));
    EXPECT_BYTES(found.data(), model.at(), found.size());
}

CASE(bytes_survive_every_direction) {
    const size_t size = (3 << 20) + 13;
    Bytes source = pattern(size);
    unsigned char *first = on_device<unsigned char>(size), *second = on_device<unsigned char>(size);
    for (bool inferred : {false, true}) {
        auto kind = [=](cudaMemcpyKind named) { return inferred ? cudaMemcpyDefault : named; };
        Bytes back(size), again(size);
        source[0]++;
        CHECK(cudaMemcpy(first, source.data(), size, kind(cudaMemcpyHostToDevice)));
        CHECK(cudaMemcpy(second, first, size, kind(cudaMemcpyDeviceToDevice)));
        CHECK(cudaMemcpy(back.data(), second, size, kind(cudaMemcpyDeviceToHost)));
        CHECK(cudaMemcpy(again.data(), back.data(), size, kind(cudaMemcpyHostToHost)));
        EXPECT(again == source);
    }
}

CASE(pinned_memory_is_read_and_written_in_stream_order) {
    int *source = pinned(), *result = pinned(), *first = on_device(), *second = on_device();
    cudaStream_t stream = new_stream();
    Gate gate(stream);
    CHECK(cudaMemcpyAsync(first, source, sizeof(int), cudaMemcpyHostToDevice, stream));
    CHECK(cudaMemcpyAsync(second, first, sizeof(int), cudaMemcpyDeviceToDevice, stream));
    CHECK(cudaMemcpyAsync(result, second, sizeof(int), cudaMemcpyDeviceToHost, stream));
    *source = 77;
    EXPECT_EQ(*result, 0);
    gate.open();
    CHECK(cudaStreamSynchronize(stream));
    EXPECT_EQ(*result, 77);
}

CASE(a_pageable_source_is_consumed_before_the_call_returns) {
    int source = 5, *device = on_device();
    CHECK(cudaMemcpyAsync(device, &source, sizeof source, cudaMemcpyHostToDevice, new_stream()));
    *(volatile int *)&source = 6;
    EXPECT_EQ(fetch(device), 5);
}

CASE(bad_copies_are_refused_and_empty_ones_are_not) {
    Bytes host(8 << 20);
    char *device = on_device<char>(4096);
    const cudaMemcpyKind up = cudaMemcpyHostToDevice;
    CHECK(cudaMemcpy(nullptr, nullptr, 0, up));
    CHECK(cudaMemcpy2D(device, 16, host.data(), 16, 16, 0, up));
    CHECK(cudaMemset(device, 1, 0));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpy(nullptr, host.data(), 4, up));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpy(device, nullptr, 4, up));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpy(device, host.data(), host.size(), up));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemset(device, 0, host.size()));
    EXPECT_ERROR(cudaErrorInvalidMemcpyDirection,
                 cudaMemcpy(device, host.data(), 4, cudaMemcpyKind(7)));
    EXPECT_ERROR(cudaErrorInvalidPitchValue, cudaMemcpy2D(device, 8, host.data(), 16, 16, 2, up));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpy3D(nullptr));
    CHECK(cudaDeviceSynchronize());
}

CASE(rectangles_leave_their_padding_alone) {
    unsigned char *device;
    size_t pitch;
    CHECK(cudaMallocPitch(&device, &pitch, 100, 9));
    EXPECT(pitch >= 100 && pitch % attribute(cudaDevAttrTexturePitchAlignment) == 0);
    Model model(pitch, 9, 1, 1), host(77, 9, 1, 2), expected = host;
    CHECK(cudaMemcpy(device, model.at(), pitch * 9, cudaMemcpyHostToDevice));

    CHECK(cudaMemcpy2D(device + pitch + 3, pitch, host.at(), 77, 50, 7, cudaMemcpyHostToDevice));
    model.copy({3, 1, 0}, host, {}, {50, 7, 1});
    model.expect_on_device(device);

    CHECK(cudaMemcpy2DAsync(host.at(), 77, device, pitch, 61, 8, cudaMemcpyDefault, new_stream()));
    CHECK(cudaDeviceSynchronize());
    expected.copy({}, model, {}, {61, 8, 1});
    EXPECT(host.bytes == expected.bytes);
}

CASE(memsets_fill_exactly_their_extent) {
    Model model(64, 6, 4, 1);
    unsigned char *device = upload(model.bytes);
    cudaPitchedPtr box = model.pitched(device);
    cudaStream_t stream = new_stream();
    auto filled = [&](cudaError_t error, int value, cudaExtent extent) {
        CHECK(error);
        model.fill(value, extent);
        model.expect_on_device(device);
    };
    filled(cudaMemset3D(box, 1, {50, 6, 3}), 1, {50, 6, 3});
    filled(cudaMemset3DAsync(box, 2, {41, 4, 4}, stream), 2, {41, 4, 4});
    filled(cudaMemset2D(device, 64, 3, 33, 5), 3, {33, 5, 1});
    filled(cudaMemset2DAsync(device, 64, 4, 20, 3, stream), 4, {20, 3, 1});
    filled(cudaMemset(device, 0x1205, 13), 5, {13, 1, 1});
    filled(cudaMemsetAsync(device, 6, 7, stream), 6, {7, 1, 1});
}

CASE(boxes_move_between_linear_memories) {
    cudaPitchedPtr device;
    CHECK(cudaMalloc3D(&device, {40, 6, 5}));
    EXPECT(device.pitch >= 40 && device.xsize == 40 && device.ysize == 6);
    Model model(device.pitch, 6, 5, 1), host(33, 7, 4, 2), expected = host;
    CHECK(cudaMemcpy(device.ptr, model.at(), model.bytes.size(), cudaMemcpyHostToDevice));

    cudaMemcpy3DParms up = {nullptr, {2, 3, 1}, host.pitched(host.at()), nullptr,
                            {5, 1, 2}, device, {30, 4, 3}, cudaMemcpyHostToDevice};
    CHECK(cudaMemcpy3D(&up));
    model.copy(up.dstPos, host, up.srcPos, up.extent);
    model.expect_on_device(device.ptr);

    cudaMemcpy3DParms down = {nullptr, {1, 0, 1}, device, nullptr,
                              {0, 2, 0}, up.srcPtr, {31, 5, 4}, cudaMemcpyDefault};
    CHECK(cudaMemcpy3DAsync(&down, new_stream()));
    CHECK(cudaDeviceSynchronize());
    expected.copy(down.dstPos, model, down.srcPos, down.extent);
    EXPECT(host.bytes == expected.bytes);
}

CASE(boxes_in_arrays_count_in_elements) {
    cudaChannelFormatDesc format = cudaCreateChannelDesc<short2>();
    cudaArray_t array;
    CHECK(cudaMalloc3DArray(&array, &format, {10, 6, 5}));
    Model model(40, 6, 5, 1), host(36, 4, 3, 2), expected = host;
    cudaMemcpy3DParms up = {nullptr, {}, model.pitched(model.at()), array,
                            {}, {}, {10, 6, 5}, cudaMemcpyHostToDevice};
    CHECK(cudaMemcpy3D(&up));

    cudaMemcpy3DParms down = {array, {2, 1, 3}, {}, nullptr, {4, 1, 0},
                              host.pitched(host.at()), {7, 3, 2}, cudaMemcpyDeviceToHost};
    CHECK(cudaMemcpy3D(&down));
    expected.copy(down.dstPos, model, {8, 1, 3}, {28, 3, 2});
    EXPECT(host.bytes == expected.bytes);

    down.srcPos.x = 4;
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpy3D(&down));
    up.dstPtr = up.srcPtr;
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpy3D(&up));
}

CASE(rectangles_in_arrays_count_in_bytes) {
    Model first(64, 8, 1, 1), second(48, 8, 1, 2), linear(40, 8, 1, 3);
    cudaArray_t from = array_of(first), to = array_of(second);
    unsigned char *device = upload(linear.bytes);
    cudaStream_t stream = new_stream();
    const cudaMemcpyKind kind = cudaMemcpyDeviceToDevice;

    CHECK(cudaMemcpy2DToArrayAsync(from, 8, 2, device, 40, 32, 5, kind, stream));
    first.copy({8, 2, 0}, linear, {}, {32, 5, 1});
    CHECK(cudaMemcpy2DArrayToArray(to, 4, 1, from, 16, 3, 40, 4, kind));
    second.copy({4, 1, 0}, first, {16, 3, 0}, {40, 4, 1});
    CHECK(cudaMemcpy2DFromArrayAsync(device, 40, to, 12, 0, 20, 8, kind, stream));
    linear.copy({}, second, {12, 0, 0}, {20, 8, 1});
    expect_in_array(from, first);
    expect_in_array(to, second);
    linear.expect_on_device(device);

    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpy2DToArray(to, 0, 4, device, 40, 32, 5, kind));
    EXPECT_ERROR(cudaErrorInvalidMemcpyDirection,
                 cudaMemcpy2DToArray(to, 0, 0, device, 40, 32, 5, cudaMemcpyDeviceToHost));
}

CASE(runs_of_bytes_wrap_from_row_to_row) {
    Model first(64, 8, 1, 1), second(48, 8, 1, 2);
    cudaArray_t from = array_of(first), to = array_of(second);
    cudaStream_t stream = new_stream();
    Bytes run = pattern(300, 3), back(300);

    CHECK(cudaMemcpyToArray(from, 20, 1, run.data(), 300, cudaMemcpyHostToDevice));
    memcpy(first.at(20, 1), run.data(), 300);
    CHECK(cudaMemcpyToArrayAsync(from, 0, 0, upload(run), 68, cudaMemcpyDeviceToDevice, stream));
    memcpy(first.at(), run.data(), 68);
    CHECK(cudaMemcpyArrayToArray(to, 8, 2, from, 4, 1, 200, cudaMemcpyDeviceToDevice));
    memcpy(second.at(8, 2), first.at(4, 1), 200);
    expect_in_array(from, first);
    expect_in_array(to, second);

    CHECK(cudaMemcpyFromArray(back.data(), to, 44, 0, 300, cudaMemcpyDeviceToHost));
    EXPECT_BYTES(back.data(), second.at(44), 300);
    CHECK(cudaMemcpyFromArrayAsync(back.data(), from, 0, 2, 128, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    EXPECT_BYTES(back.data(), first.at(0, 2), 128);
    EXPECT_ERROR(cudaErrorInvalidValue,
                 cudaMemcpyFromArray(back.data(), to, 0, 7, 52, cudaMemcpyDeviceToHost));
}

CASE(copies_cross_devices_without_peer_access) {
    int last = device_count() - 1;
    Model near(32, 4, 3, 1), far(48, 5, 3, 2);
    unsigned char *here = upload(near.bytes);
    CHECK(cudaSetDevice(last));
    unsigned char *there = upload(far.bytes);
    cudaStream_t stream = new_stream();

    CHECK(cudaMemcpyPeer(there, last, here, 0, 100));
    memcpy(far.at(), near.at(), 100);
    CHECK(cudaMemcpyPeerAsync(here, 0, there + 200, last, 50, stream));
    memcpy(near.at(), far.at(200), 50);

    cudaMemcpy3DPeerParms out = {nullptr, {1, 1, 0}, near.pitched(here), 0, nullptr,
                                 {8, 0, 1}, far.pitched(there), last, {30, 3, 2}};
    CHECK(cudaMemcpy3DPeer(&out));
    far.copy(out.dstPos, near, out.srcPos, out.extent);
    cudaMemcpy3DPeerParms in = {nullptr, {},         out.dstPtr, last,     nullptr,
                                {},      out.srcPtr, 0,          {9, 4, 3}};
    CHECK(cudaMemcpy3DPeerAsync(&in, stream));
    near.copy({}, far, {}, in.extent);
    CHECK(cudaDeviceSynchronize());
    far.expect_on_device(there);
    near.expect_on_device(here);
    EXPECT_ERROR(cudaErrorInvalidDevice, cudaMemcpyPeer(there, last + 1, here, 0, 4));
}
