// Pitched, 2D, 3D and array copies.
#include "buffer.h"

// A block of bytes in linear memory, and where a copy starts in it.
struct Side {
    size_t pitch, height, x, y, z;

    size_t size(size_t depth) const { return pitch * height * (z + depth); }
    size_t offset(size_t row, size_t layer) const {
        return x + pitch * (y + row + height * (z + layer));
    }
};

struct Extent {
    size_t width, height, depth;
};

static CUmemorytype type_of(Kind kind) {
    return kind == DEVICE    ? CU_MEMORYTYPE_DEVICE
           : kind == MANAGED ? CU_MEMORYTYPE_UNIFIED
                             : CU_MEMORYTYPE_HOST;
}

// Fills in the fields that all of the API's descriptions of a copy have.
template <class Copy>
static Copy describe(const Buffer &to, Side in_to, const Buffer &from, Side in_from,
                     Extent extent) {
    Copy copy = {};
    copy.srcMemoryType = type_of(from.kind), copy.dstMemoryType = type_of(to.kind);
    if (copy.srcMemoryType == CU_MEMORYTYPE_HOST) copy.srcHost = from.host();
    else copy.srcDevice = from.address;
    if (copy.dstMemoryType == CU_MEMORYTYPE_HOST) copy.dstHost = to.host();
    else copy.dstDevice = to.address;
    copy.srcPitch = in_from.pitch, copy.srcXInBytes = in_from.x, copy.srcY = in_from.y;
    copy.dstPitch = in_to.pitch, copy.dstXInBytes = in_to.x, copy.dstY = in_to.y;
    copy.WidthInBytes = extent.width, copy.Height = extent.height;
    if constexpr (sizeof(Copy) > sizeof(CUDA_MEMCPY2D)) {
        copy.srcHeight = in_from.height, copy.srcZ = in_from.z;
        copy.dstHeight = in_to.height, copy.dstZ = in_to.z;
        copy.Depth = extent.depth;
    }
    return copy;
}

template <class Copy, class Submit>
static void check_box(const char *name, Kind to_kind, Side in_to, Kind from_kind, Side in_from,
                      Extent extent, Submit submit) {
    Buffer to(to_kind, in_to.size(extent.depth)), from(from_kind, in_from.size(extent.depth));
    Bytes source(from.size, 1), expected(to.size, 2);
    char after[96];
    from.write(source.data);
    to.write(expected.data);
    Copy copy = describe<Copy>(to, in_to, from, in_from, extent);
    snprintf(after, sizeof after, "%s from %s memory", name, KIND_NAMES[from_kind]);
    if (CUresult error = submit(&copy)) FAIL("%s to %s: %d", after, KIND_NAMES[to_kind], error);
    CHECK(cuCtxSynchronize());
    for (size_t layer = 0; layer < extent.depth; layer++)
        for (size_t row = 0; row < extent.height; row++)
            memcpy(expected.data + in_to.offset(row, layer),
                   source.data + in_from.offset(row, layer), extent.width);
    to.expect(expected.data, after);
}

CASE(rectangles_move_between_all_kinds_of_memory) {
    start();
    CUstream stream = new_stream();
    const Side in_to = {512, 9, 3, 2, 0}, in_from = {1024, 8, 17, 1, 0};
    const Extent extent = {101, 6, 1};
    for (Kind to : KINDS)
        for (Kind from : KINDS) {
            check_box<CUDA_MEMCPY2D>("cuMemcpy2D", to, in_to, from, in_from, extent, cuMemcpy2D);
            check_box<CUDA_MEMCPY2D>("cuMemcpy2DAsync", to, in_to, from, in_from, extent,
                                     [&](auto copy) { return cuMemcpy2DAsync(copy, stream); });
            check_box<CUDA_MEMCPY2D>("cuMemcpy2DUnaligned", to, {111, 9, 3, 2, 0}, from,
                                     {131, 8, 17, 1, 0}, extent, cuMemcpy2DUnaligned);
        }
}

CASE(boxes_move_between_all_kinds_of_memory) {
    start();
    CUstream stream = new_stream();
    const Side in_to = {512, 9, 3, 2, 1}, in_from = {1024, 8, 17, 1, 2};
    const Extent extent = {101, 6, 3};
    for (Kind to : KINDS)
        for (Kind from : KINDS) {
            check_box<CUDA_MEMCPY3D>("cuMemcpy3D", to, in_to, from, in_from, extent, cuMemcpy3D);
            check_box<CUDA_MEMCPY3D>("cuMemcpy3DAsync", to, in_to, from, in_from, extent,
                                     [&](auto copy) { return cuMemcpy3DAsync(copy, stream); });
        }
}

CASE(large_pageable_boxes_arrive_whatever_their_shape) {
    start();
    for (Extent extent : {Extent{5 * MiB + 1, 2, 1}, Extent{3001, 900, 2}, Extent{9, 7, 1500}}) {
        size_t pitch = (extent.width + 8 + 511) / 512 * 512;
        Side on_gpu = {pitch, extent.height + 1, 8, 1, 1};
        Side on_host = {extent.width + 3, extent.height + 2, 2, 2, 0};
        check_box<CUDA_MEMCPY3D>("cuMemcpy3D", DEVICE, on_gpu, PAGEABLE, on_host, extent,
                                 cuMemcpy3D);
        check_box<CUDA_MEMCPY3D>("cuMemcpy3D", PAGEABLE, on_host, DEVICE, on_gpu, extent,
                                 cuMemcpy3D);
    }
}

CASE(peer_boxes_name_their_contexts) {
    start();
    CUstream stream = new_stream();
    const Side in_to = {512, 9, 3, 2, 1}, in_from = {1024, 8, 17, 1, 2};
    for (bool async : {false, true})
        check_box<CUDA_MEMCPY3D_PEER>("a peer copy", DEVICE, in_to, DEVICE, in_from, {101, 6, 3},
                                      [&](CUDA_MEMCPY3D_PEER *copy) {
                                          copy->srcContext = copy->dstContext = context;
                                          return async ? cuMemcpy3DPeerAsync(copy, stream)
                                                       : cuMemcpy3DPeer(copy);
                                      });
}

CASE(a_pitched_allocation_has_aligned_rows) {
    start();
    CUdeviceptr memory, base;
    size_t pitch, size;
    CHECK(cuMemAllocPitch(&memory, &pitch, 1001, 7, 4));
    EXPECT(pitch >= 1001 && pitch % attribute(CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT) == 0);
    CHECK(cuMemGetAddressRange(&base, &size, memory + 6 * pitch + 1000));
    EXPECT(base == memory && size >= 6 * pitch + 1001);
    CHECK(cuMemsetD2D8(memory, pitch, 0x5a, 1001, 7));
    EXPECT_EQ(value_at<uint8_t>(memory + 6 * pitch + 1000), 0x5a);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemAllocPitch(&memory, &pitch, 1001, 7, 3));
}

static CUarray new_word_array(size_t width, size_t height = 0, size_t depth = 0) {
    CUarray array;
    CUDA_ARRAY3D_DESCRIPTOR shape = {width, height, depth, CU_AD_FORMAT_UNSIGNED_INT32, 1, 0};
    CHECK(cuArray3DCreate(&array, &shape));
    return array;
}

CASE(linear_copies_reach_one_dimensional_arrays) {
    start();
    CUstream stream = new_stream();
    Bytes source(400, 1);
    CUarray first = new_word_array(200), second = new_word_array(300);
    CUdeviceptr memory = allocate(400);
    for (Kind kind : {PAGEABLE, PINNED, REGISTERED}) {
        Buffer from(kind, 400), to(kind, 400);
        source.data[0]++;
        from.write(source.data);
        CHECK(cuMemcpyHtoA(first, 8, from.host(), 400));
        CHECK(cuMemcpyAtoA(second, 40, first, 8, 400));
        CHECK(cuMemcpyAtoD(memory, second, 40, 400));
        CHECK(cuMemcpyDtoA(first, 400, memory, 400));
        CHECK(cuMemcpyAtoH(to.host(), first, 400, 400));
        to.expect(source.data, "a chain of array copies");

        source.data[399]++;
        from.write(source.data);
        CHECK(cuMemcpyHtoAAsync(second, 800, from.host(), 400, stream));
        CHECK(cuMemcpyAtoHAsync(to.host(), second, 800, 400, stream));
        CHECK(cuStreamSynchronize(stream));
        to.expect(source.data, "asynchronous array copies");
    }
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoA(first, 404, source.data, 400));
}

// A volume of 8 x 6 x 4 words, each of which spells its own coordinates.
struct Volume {
    uint32_t words[4][6][8];

    Volume() {
        for (uint32_t z = 0; z < 4; z++)
            for (uint32_t y = 0; y < 6; y++)
                for (uint32_t x = 0; x < 8; x++) words[z][y][x] = 100 * z + 10 * y + x;
    }
};

// The words of a volume from (3, 2, 1) to (4, 3, 2).
constexpr uint32_t CORNER[] = {123, 124, 133, 134, 223, 224, 233, 234};

CASE(boxes_move_in_and_out_of_arrays) {
    start();
    Volume volume;
    uint32_t seen[8] = {};
    CUarray whole = new_word_array(8, 6, 4), part = new_word_array(3, 3, 3);
    CUDA_MEMCPY3D in = {}, across = {}, out = {};
    in.srcMemoryType = CU_MEMORYTYPE_HOST, in.srcHost = &volume, in.srcPitch = 32, in.srcHeight = 6;
    in.dstMemoryType = CU_MEMORYTYPE_ARRAY, in.dstArray = whole;
    in.WidthInBytes = 32, in.Height = 6, in.Depth = 4;
    CHECK(cuMemcpy3D(&in));

    across.srcMemoryType = across.dstMemoryType = CU_MEMORYTYPE_ARRAY;
    across.srcArray = whole, across.srcXInBytes = 12, across.srcY = 2, across.srcZ = 1;
    across.dstArray = part, across.dstXInBytes = 4, across.dstY = 1, across.dstZ = 1;
    across.WidthInBytes = 8, across.Height = 2, across.Depth = 2;
    CHECK(cuMemcpy3D(&across));

    out.srcMemoryType = CU_MEMORYTYPE_ARRAY, out.srcArray = part;
    out.srcXInBytes = 4, out.srcY = 1, out.srcZ = 1;
    out.dstMemoryType = CU_MEMORYTYPE_HOST, out.dstHost = seen, out.dstPitch = 8, out.dstHeight = 2;
    out.WidthInBytes = 8, out.Height = 2, out.Depth = 2;
    CHECK(cuMemcpy3D(&out));
    EXPECT_BYTES(seen, CORNER, sizeof CORNER);

    out.srcZ = 2;
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpy3D(&out));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpy3DAsync(&out, nullptr));
}

CASE(a_batch_of_boxes_counts_in_elements) {
    start();
    CUstream stream = new_stream();
    Volume volume;
    uint32_t *seen = pinned(8);
    size_t failed;
    CUDA_MEMCPY3D_BATCH_OP in = {}, out = {};
    in.src.type = CU_MEMCPY_OPERAND_TYPE_POINTER, in.src.op.ptr.ptr = address_of(&volume);
    in.dst.type = CU_MEMCPY_OPERAND_TYPE_ARRAY, in.dst.op.array.array = new_word_array(8, 6, 4);
    in.extent = {8, 6, 4}, in.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
    out.src = in.dst, out.src.op.array.offset = {3, 2, 1};
    out.dst.type = CU_MEMCPY_OPERAND_TYPE_POINTER, out.dst.op.ptr.ptr = address_of(seen);
    out.extent = {2, 2, 2}, out.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    CHECK(cuMemcpy3DBatchAsync(1, &in, &failed, 0, stream));
    CHECK(call_version("cuMemcpy3DBatchAsync", 13000, size_t{1}, &out, 0ull, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT_BYTES(seen, CORNER, sizeof CORNER);
}

CASE(a_rectangle_must_fit_its_pitch_and_its_allocation) {
    start();
    Buffer to(DEVICE, 2 * MiB), from(PINNED, 4 * MiB);
    const Side side = {512, 0, 0, 0, 0};
    for (Extent extent : {Extent{513, 2, 1}, Extent{512, 4097, 1}}) {
        auto copy = describe<CUDA_MEMCPY2D>(to, side, from, side, extent);
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpy2D(&copy));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpy2DAsync(&copy, nullptr));
    }
    CHECK(cuCtxSynchronize());
}
