// Arrays, and the texture and surface objects by which kernels read them.
#include "support.h"
#include "textures.ptx.h"

constexpr size_t WIDTH = 8, HEIGHT = 4;

// Runs a kernel of textures.cu and returns what it read.
static float look(const char *kernel, unsigned long long object, float x, float y = 0,
                  float z = 0) {
    static CUmodule kernels = load(textures_ptx);
    static float *texel = pinned<float>();
    void *arguments[] = {&texel, &object, &x, &y, &z};
    CHECK(launch_one(function_in(kernels, kernel), nullptr, arguments));
    CHECK(cuCtxSynchronize());
    return *texel;
}

static CUDA_ARRAY3D_DESCRIPTOR floats(size_t depth = 0, unsigned flags = 0) {
    return {WIDTH, HEIGHT, depth, CU_AD_FORMAT_FLOAT, 1, flags};
}

// Makes each element base + 100 z + 10 y + x.
static CUarray fill(CUarray array, float base = 0) {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    float values[2][HEIGHT][WIDTH];
    CHECK(cuArray3DGetDescriptor(&shape, array));
    for (size_t z = 0; z < 2; z++)
        for (size_t y = 0; y < HEIGHT; y++)
            for (size_t x = 0; x < WIDTH; x++) values[z][y][x] = base + 100 * z + 10 * y + x;
    CUDA_MEMCPY3D copy = {};
    copy.srcMemoryType = CU_MEMORYTYPE_HOST, copy.srcHost = values;
    copy.srcPitch = sizeof values[0][0], copy.srcHeight = HEIGHT;
    copy.dstMemoryType = CU_MEMORYTYPE_ARRAY, copy.dstArray = array;
    copy.WidthInBytes = shape.Width * 4, copy.Height = shape.Height,
    copy.Depth = shape.Depth ? 2 : 1;
    CHECK(cuMemcpy3D(&copy));
    return array;
}

static CUarray new_array(CUDA_ARRAY3D_DESCRIPTOR shape) {
    CUarray array;
    CHECK(cuArray3DCreate(&array, &shape));
    return array;
}

static CUDA_RESOURCE_DESC resource_of(CUarray array) {
    CUDA_RESOURCE_DESC resource = {};
    resource.resType = CU_RESOURCE_TYPE_ARRAY, resource.res.array.hArray = array;
    return resource;
}

static CUtexObject new_texture(CUDA_RESOURCE_DESC resource, CUDA_TEXTURE_DESC sampling = {},
                               const CUDA_RESOURCE_VIEW_DESC *view = nullptr) {
    CUtexObject texture;
    CHECK(cuTexObjectCreate(&texture, &resource, &sampling, view));
    return texture;
}

CASE(an_array_keeps_its_shape) {
    start();
    CUarray array, plane;
    CUDA_ARRAY_DESCRIPTOR flat = {30, 20, CU_AD_FORMAT_UNSIGNED_INT16, 2}, seen;
    CUDA_ARRAY3D_DESCRIPTOR seen_3d;
    CHECK(cuArrayCreate(&array, &flat));
    CHECK(cuArrayGetDescriptor(&seen, array));
    EXPECT_BYTES(&seen, &flat, sizeof flat);
    CHECK(cuArray3DGetDescriptor(&seen_3d, array));
    EXPECT(seen_3d.Width == 30 && seen_3d.Height == 20 && seen_3d.Depth == 0 &&
           seen_3d.NumChannels == 2);

    CUDA_ARRAY_SPARSE_PROPERTIES tiles;
    CUDA_ARRAY_MEMORY_REQUIREMENTS needs;
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuArrayGetPlane(&plane, array, 0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuArrayGetSparseProperties(&tiles, array));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuArrayGetMemoryRequirements(&needs, array, device));
    CHECK(cuArrayDestroy(array));
    flat.NumChannels = 5;
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuArrayCreate(&array, &flat));
    flat = {0, 20, CU_AD_FORMAT_FLOAT, 1};
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuArrayCreate(&array, &flat));
}

CASE(a_texture_samples_as_it_is_described) {
    start();
    CUarray array = fill(new_array(floats()));
    CUDA_TEXTURE_DESC sampling = {}, kept;
    CUDA_RESOURCE_DESC resource;
    sampling.addressMode[0] = CU_TR_ADDRESS_MODE_CLAMP,
    sampling.addressMode[1] = CU_TR_ADDRESS_MODE_BORDER;
    CUtexObject nearest = new_texture(resource_of(array), sampling);
    EXPECT_EQ(look("sample_2d", nearest, 3.5, 2.5), 23);
    EXPECT_EQ(look("sample_2d", nearest, 99, 2.5), 27);
    EXPECT_EQ(look("sample_2d", nearest, 3.5, 99), 0);

    sampling.addressMode[0] = CU_TR_ADDRESS_MODE_WRAP;
    sampling.filterMode = CU_TR_FILTER_MODE_LINEAR, sampling.flags = CU_TRSF_NORMALIZED_COORDINATES;
    CUtexObject blended = new_texture(resource_of(array), sampling);
    EXPECT(look("sample_2d", blended, 1.5, 0.5) == 18.5);
    CHECK(cuTexObjectGetTextureDesc(&kept, blended));
    EXPECT(kept.filterMode == sampling.filterMode &&
           kept.addressMode[1] == sampling.addressMode[1]);
    CHECK(cuTexObjectGetResourceDesc(&resource, blended));
    EXPECT(resource.resType == CU_RESOURCE_TYPE_ARRAY && resource.res.array.hArray == array);
    CHECK(cuTexObjectDestroy(blended));
    EXPECT_EQ(look("sample_2d", nearest, 0, 1), 10);
}

CASE(a_texture_may_lie_in_linear_or_pitched_memory) {
    start();
    const float values[] = {1, 2, 3, 4};
    CUdeviceptr memory;
    size_t pitch;
    CHECK(cuMemAllocPitch(&memory, &pitch, sizeof values, 2, 4));
    upload(memory + pitch, values, sizeof values);
    CUDA_RESOURCE_DESC linear = {}, pitched = {}, kept;
    linear.resType = CU_RESOURCE_TYPE_LINEAR,
    linear.res.linear = {memory, CU_AD_FORMAT_FLOAT, 1, 2 * pitch};
    pitched.resType = CU_RESOURCE_TYPE_PITCH2D,
    pitched.res.pitch2D = {memory, CU_AD_FORMAT_FLOAT, 1, 4, 2, pitch};
    EXPECT_EQ(look("fetch", new_texture(linear), pitch / 4 + 1), 2);
    CUtexObject texture = new_texture(pitched);
    EXPECT_EQ(look("sample_2d", texture, 2, 1), 3);
    CHECK(cuTexObjectGetResourceDesc(&kept, texture));
    EXPECT(kept.res.pitch2D.devPtr == memory && kept.res.pitch2D.pitchInBytes == pitch);
}

CASE(volumes_layers_and_views) {
    start();
    EXPECT_EQ(look("sample_3d", new_texture(resource_of(fill(new_array(floats(2))))), 3, 2, 1),
              123);
    CUDA_RESOURCE_DESC layers = resource_of(fill(new_array(floats(2, CUDA_ARRAY3D_LAYERED))));
    CUtexObject whole = new_texture(layers);
    EXPECT_EQ(look("sample_layer", whole, 3, 2, 0), 23);

    CUDA_RESOURCE_VIEW_DESC view =
                                {CU_RES_VIEW_FORMAT_FLOAT_1X32, WIDTH, HEIGHT, 2, 0, 0, 1, 1, {}},
                            kept;
    CUtexObject second_layer = new_texture(layers, {}, &view);
    EXPECT_EQ(look("sample_layer", second_layer, 3, 2, 0), 123);
    CHECK(cuTexObjectGetResourceViewDesc(&kept, second_layer));
    EXPECT(kept.format == view.format && kept.width == WIDTH && kept.firstLayer == 1);
}

CASE(a_mipmap_has_an_array_for_each_level) {
    start();
    CUDA_ARRAY3D_DESCRIPTOR shape = floats();
    CUmipmappedArray mipmap;
    CUarray level;
    CHECK(cuMipmappedArrayCreate(&mipmap, &shape, 2));
    for (unsigned index = 0; index < 2; index++) {
        CHECK(cuMipmappedArrayGetLevel(&level, mipmap, index));
        CHECK(cuArray3DGetDescriptor(&shape, fill(level, 1000 * index)));
        EXPECT(shape.Width == WIDTH >> index && shape.Height == HEIGHT >> index);
    }
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMipmappedArrayGetLevel(&level, mipmap, 2));

    CUDA_RESOURCE_DESC resource = {};
    CUDA_TEXTURE_DESC sampling = {};
    resource.resType = CU_RESOURCE_TYPE_MIPMAPPED_ARRAY,
    resource.res.mipmap.hMipmappedArray = mipmap;
    sampling.flags = CU_TRSF_NORMALIZED_COORDINATES, sampling.maxMipmapLevelClamp = 1;
    CUtexObject texture = new_texture(resource, sampling);
    EXPECT_EQ(look("sample_level", texture, 0.9, 0.9, 0), 37);
    EXPECT_EQ(look("sample_level", texture, 0.9, 0.9, 1), 1013);
    CHECK(cuTexObjectDestroy(texture));

    CUDA_ARRAY_SPARSE_PROPERTIES tiles;
    CUDA_ARRAY_MEMORY_REQUIREMENTS needs;
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMipmappedArrayGetSparseProperties(&tiles, mipmap));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuMipmappedArrayGetMemoryRequirements(&needs, mipmap, device));
    CHECK(cuMipmappedArrayDestroy(mipmap));
}

CASE(a_surface_writes_to_its_array) {
    start();
    CUarray array = fill(new_array(floats(0, CUDA_ARRAY3D_SURFACE_LDST)));
    CUDA_RESOURCE_DESC resource = resource_of(array), kept;
    CUsurfObject surface;
    CHECK(cuSurfObjectCreate(&surface, &resource));
    EXPECT_EQ(look("exchange", surface, 5, 3, 77), 35);
    CHECK(cuSurfObjectGetResourceDesc(&kept, surface));
    EXPECT_EQ(kept.res.array.hArray, array);
    CHECK(cuSurfObjectDestroy(surface));

    float seen[2];
    CUDA_MEMCPY2D copy = {};
    copy.srcMemoryType = CU_MEMORYTYPE_ARRAY, copy.srcArray = array, copy.srcXInBytes = 16,
    copy.srcY = 3;
    copy.dstMemoryType = CU_MEMORYTYPE_HOST, copy.dstHost = seen;
    copy.WidthInBytes = copy.dstPitch = sizeof seen, copy.Height = 1;
    CHECK(cuMemcpy2D(&copy));
    EXPECT(seen[0] == 34 && seen[1] == 77);
}

CASE(a_planar_array_has_planes) {
    start();
    CUDA_ARRAY3D_DESCRIPTOR shape = {64, 32, 0, CU_AD_FORMAT_NV12, 3, 0};
    CUarray array, plane;
    // An H100 finds the format invalid.
    CUresult made = cuArray3DCreate(&array, &shape);
    if (made == CUDA_ERROR_NOT_SUPPORTED || made == CUDA_ERROR_INVALID_VALUE)
        SKIP("the device has no planar formats");
    CHECK(made);
    CHECK(cuArrayGetPlane(&plane, array, 1));
    CHECK(cuArray3DGetDescriptor(&shape, plane));
    EXPECT(shape.Width == 32 && shape.Height == 16 && shape.NumChannels == 2);
}

CASE(an_array_without_memory_says_what_it_needs) {
    start();
    REQUIRE(DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED);
    CUDA_ARRAY3D_DESCRIPTOR shape = floats(0, CUDA_ARRAY3D_DEFERRED_MAPPING);
    CUDA_ARRAY_MEMORY_REQUIREMENTS flat, with_levels;
    CUmipmappedArray mipmap;
    CHECK(cuArrayGetMemoryRequirements(&flat, new_array(shape), device));
    CHECK(cuMipmappedArrayCreate(&mipmap, &shape, 2));
    CHECK(cuMipmappedArrayGetMemoryRequirements(&with_levels, mipmap, device));
    EXPECT(flat.size >= 4 * WIDTH * HEIGHT && with_levels.size >= flat.size && flat.alignment > 0);
}

CASE(a_sparse_array_has_tiles) {
    start();
    REQUIRE(SPARSE_CUDA_ARRAY_SUPPORTED);
    CUDA_ARRAY3D_DESCRIPTOR shape = {1024, 1024, 0, CU_AD_FORMAT_FLOAT, 1, CUDA_ARRAY3D_SPARSE};
    CUDA_ARRAY_SPARSE_PROPERTIES flat, with_levels;
    CUmipmappedArray mipmap;
    CHECK(cuArrayGetSparseProperties(&flat, new_array(shape)));
    CHECK(cuMipmappedArrayCreate(&mipmap, &shape, 2));
    CHECK(cuMipmappedArrayGetSparseProperties(&with_levels, mipmap));
    EXPECT(flat.tileExtent.width > 0 && flat.tileExtent.width == with_levels.tileExtent.width);
}
