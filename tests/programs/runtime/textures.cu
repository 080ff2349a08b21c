// Arrays, mipmaps, textures and surfaces.

#include "common.h"

template <class T> __global__ void fetch_1d(T *result, cudaTextureObject_t texture, int x) {
    *result = tex1Dfetch<T>(texture, x);
}

__global__ void sample_2d(float *result, cudaTextureObject_t texture, float x, float y) {
    *result = tex2D<float>(texture, x, y);
}

__global__ void sample_level(float *result, cudaTextureObject_t texture, float level) {
    *result = tex2DLod<float>(texture, 0.5f, 0.5f, level);
}

__global__ void negate(cudaSurfaceObject_t surface) {
    int x = threadIdx.x * sizeof(float), y = threadIdx.y;
    surf2Dwrite(-surf2Dread<float>(surface, x, y), surface, x, y);
}

static const float SQUARE[2][2] = {{1, 2}, {3, 4}};
static const cudaChannelFormatDesc FLOATS = {32, 0, 0, 0, cudaChannelFormatKindFloat};

static bool operator==(const cudaChannelFormatDesc &a, const cudaChannelFormatDesc &b) {
    return !memcmp(&a, &b, sizeof a);
}

static cudaResourceDesc square_array(unsigned flags = 0) {
    cudaResourceDesc resource = {};
    resource.resType = cudaResourceTypeArray;
    CHECK(cudaMallocArray(&resource.res.array.array, &FLOATS, 2, 2, flags));
    CHECK(cudaMemcpy2DToArray(resource.res.array.array, 0, 0, SQUARE, 8, 8, 2, cudaMemcpyDefault));
    return resource;
}

static cudaTextureObject_t new_texture(const cudaResourceDesc &resource,
                                       const cudaTextureDesc &sampling,
                                       const cudaResourceViewDesc *view = nullptr) {
    cudaTextureObject_t texture;
    CHECK(cudaCreateTextureObject(&texture, &resource, &sampling, view));
    return texture;
}

static float sample(cudaTextureObject_t texture, float x, float y) {
    float *result = on_device<float>();
    sample_2d<<<1, 1>>>(result, texture, x, y);
    return fetch(result);
}

CASE(an_array_remembers_its_format_and_shape) {
    const cudaChannelFormatDesc formats[] = {
        cudaCreateChannelDesc(8, 8, 8, 8, cudaChannelFormatKindUnsigned),
        cudaCreateChannelDesc<short2>(), cudaCreateChannelDescHalf(), FLOATS};
    for (const cudaChannelFormatDesc &format : formats) {
        cudaArray_t array;
        cudaChannelFormatDesc found, again;
        cudaExtent extent;
        unsigned flags;
        CHECK(cudaMalloc3DArray(&array, &format, {5, 4, 3}, cudaArrayLayered));
        CHECK(cudaArrayGetInfo(&found, &extent, &flags, array));
        CHECK(cudaGetChannelDesc(&again, array));
        EXPECT(found == format && again == format && flags == cudaArrayLayered);
        EXPECT(extent.width == 5 && extent.height == 4 && extent.depth == 3);
        CHECK(cudaFreeArray(array));
    }
}

CASE(impossible_arrays_are_refused) {
    cudaArray_t array;
    cudaChannelFormatDesc mixed = {8, 16, 0, 0, cudaChannelFormatKindSigned};
    EXPECT_ERROR(cudaErrorInvalidChannelDescriptor, cudaMallocArray(&array, &mixed, 4, 4));
    EXPECT_ERROR(cudaErrorInvalidValue,
                 cudaMalloc3DArray(&array, &FLOATS, {4, 4, 5}, cudaArrayCubemap));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMallocArray(&array, &FLOATS, 1 << 30, 4));
}

CASE(ordinary_arrays_have_no_planes_tiles_or_deferred_memory) {
    cudaArray_t array = square_array().res.array.array, plane;
    cudaMipmappedArray_t mipmap;
    CHECK(cudaMallocMipmappedArray(&mipmap, &FLOATS, {4, 4, 0}, 2));
    cudaArraySparseProperties tiles;
    cudaArrayMemoryRequirements memory;
    const cudaError_t invalid = cudaErrorInvalidValue;
    EXPECT_ERROR(invalid, cudaArrayGetPlane(&plane, array, 0));
    EXPECT_ERROR(invalid, cudaArrayGetSparseProperties(&tiles, array));
    EXPECT_ERROR(invalid, cudaMipmappedArrayGetSparseProperties(&tiles, mipmap));
    EXPECT_ERROR(invalid, cudaArrayGetMemoryRequirements(&memory, array, 0));
    EXPECT_ERROR(invalid, cudaMipmappedArrayGetMemoryRequirements(&memory, mipmap, 0));
}

CASE(a_planar_array_has_a_plane_of_colour_at_half_size) {
    cudaChannelFormatDesc format = cudaCreateChannelDescNV12();
    cudaArray_t array, colour;
    cudaExtent extent;
    cudaError_t made = cudaMallocArray(&array, &format, 64, 32);
    if (made == cudaErrorInvalidValue) SKIP("the device has no planar formats");
    CHECK(made);
    CHECK(cudaArrayGetPlane(&colour, array, 1));
    CHECK(cudaArrayGetInfo(&format, &extent, nullptr, colour));
    EXPECT(format == cudaCreateChannelDesc<uchar2>() && extent.width == 32 && extent.height == 16);
}

CASE(linear_memory_is_read_as_integers_or_as_fractions) {
    size_t max_width;
    cudaResourceDesc resource = {}, found;
    resource.resType = cudaResourceTypeLinear;
    resource.res.linear = {upload({0, 51, 255, 9}), cudaCreateChannelDesc<unsigned char>(), 4};
    CHECK(cudaDeviceGetTexture1DLinearMaxWidth(&max_width, &resource.res.linear.desc, 0));
    EXPECT(max_width >= 1 << 27);

    cudaTextureDesc sampling = {};
    cudaTextureObject_t texture = new_texture(resource, sampling);
    unsigned char *integer = on_device<unsigned char>();
    fetch_1d<<<1, 1>>>(integer, texture, 1);
    EXPECT_EQ(fetch(integer), 51);
    CHECK(cudaGetTextureObjectResourceDesc(&found, texture));
    EXPECT(found.resType == cudaResourceTypeLinear && found.res.linear.sizeInBytes == 4);
    EXPECT(found.res.linear.devPtr == resource.res.linear.devPtr);
    EXPECT(found.res.linear.desc == resource.res.linear.desc);
    CHECK(cudaDestroyTextureObject(texture));

    sampling.readMode = cudaReadModeNormalizedFloat;
    float *fraction = on_device<float>();
    fetch_1d<<<1, 1>>>(fraction, new_texture(resource, sampling), 2);
    EXPECT(fetch(fraction) == 1);
}

CASE(pitched_memory_is_a_texture) {
    void *rows;
    size_t pitch;
    CHECK(cudaMallocPitch(&rows, &pitch, 8, 2));
    CHECK(cudaMemcpy2D(rows, pitch, SQUARE, 8, 8, 2, cudaMemcpyHostToDevice));
    cudaResourceDesc resource = {}, found;
    resource.resType = cudaResourceTypePitch2D;
    resource.res.pitch2D = {rows, FLOATS, 2, 2, pitch};
    cudaTextureObject_t texture = new_texture(resource, {});
    EXPECT(sample(texture, 0.5f, 1.5f) == 3);
    CHECK(cudaGetTextureObjectResourceDesc(&found, texture));
    EXPECT(found.res.pitch2D.pitchInBytes == pitch && found.res.pitch2D.height == 2);

    cudaTextureDesc blending = {};
    blending.filterMode = cudaFilterModeLinear;
    resource.res.pitch2D.desc = cudaCreateChannelDesc<int>();
    EXPECT_ERROR(cudaErrorInvalidFilterSetting,
                 cudaCreateTextureObject(&texture, &resource, &blending, nullptr));
}

CASE(sampling_follows_its_description) {
    cudaTextureDesc sampling = {}, found;
    sampling.addressMode[0] = cudaAddressModeWrap;
    sampling.addressMode[1] = cudaAddressModeBorder;
    sampling.borderColor[0] = 9;
    sampling.filterMode = cudaFilterModeLinear;
    sampling.normalizedCoords = 1;
    cudaTextureObject_t texture = new_texture(square_array(), sampling);
    EXPECT(sample(texture, 0.5f, 0.5f) == 2.5f);
    EXPECT(sample(texture, 1.75f, 0.25f) == 2);
    EXPECT(sample(texture, 0.25f, 3) == 9);

    CHECK(cudaGetTextureObjectTextureDesc(&found, texture));
    EXPECT_EQ(found.addressMode[1], cudaAddressModeBorder);
    EXPECT(found.filterMode == cudaFilterModeLinear && found.normalizedCoords == 1);
    EXPECT_EQ(found.readMode, cudaReadModeElementType);
}

CASE(a_mipmap_has_an_array_for_each_level) {
    cudaResourceDesc resource = {};
    resource.resType = cudaResourceTypeMipmappedArray;
    cudaMipmappedArray_t &mipmap = resource.res.mipmap.mipmap;
    CHECK(cudaMallocMipmappedArray(&mipmap, &FLOATS, {4, 4, 0}, 3));
    cudaArray_t array;
    for (unsigned level = 0; level < 3; level++) {
        cudaExtent extent;
        CHECK(cudaGetMipmappedArrayLevel(&array, mipmap, level));
        CHECK(cudaArrayGetInfo(nullptr, &extent, nullptr, array));
        EXPECT_EQ(extent.width, 4 >> level);
        std::vector<float> values(16, 10.0f * level);
        CHECK(cudaMemcpy2DToArray(array, 0, 0, values.data(), 16, 4 * extent.width, extent.height,
                                  cudaMemcpyHostToDevice));
    }
    EXPECT_ERROR(cudaErrorInvalidValue, cudaGetMipmappedArrayLevel(&array, mipmap, 3));

    cudaTextureDesc sampling = {};
    sampling.normalizedCoords = 1;
    sampling.maxMipmapLevelClamp = 2;
    cudaResourceViewDesc view = {}, found;
    view.format = cudaResViewFormatFloat1;
    view.width = view.height = 4;
    view.lastMipmapLevel = 2;
    cudaTextureObject_t texture = new_texture(resource, sampling, &view);
    float *result = on_device<float>();
    sample_level<<<1, 1>>>(result, texture, 2);
    EXPECT(fetch(result) == 20);
    CHECK(cudaGetTextureObjectResourceViewDesc(&found, texture));
    EXPECT(found.format == view.format && found.width == 4 && found.lastMipmapLevel == 2);
    CHECK(cudaDestroyTextureObject(texture));
    CHECK(cudaFreeMipmappedArray(mipmap));
}

CASE(a_surface_reads_and_writes_its_array) {
    cudaResourceDesc resource = square_array(cudaArraySurfaceLoadStore), found;
    cudaSurfaceObject_t surface;
    CHECK(cudaCreateSurfaceObject(&surface, &resource));
    negate<<<1, dim3(2, 2)>>>(surface);
    float result[4];
    CHECK(
        cudaMemcpy2DFromArray(result, 8, resource.res.array.array, 0, 0, 8, 2, cudaMemcpyDefault));
    EXPECT(result[0] == -1 && result[3] == -4);
    CHECK(cudaGetSurfaceObjectResourceDesc(&found, surface));
    EXPECT(found.resType == cudaResourceTypeArray);
    EXPECT_EQ(found.res.array.array, resource.res.array.array);
    CHECK(cudaDestroySurfaceObject(surface));
}
