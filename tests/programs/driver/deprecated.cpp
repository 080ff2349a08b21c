// What NVIDIA has deprecated: texture and surface references, launches that are put together piece
// by piece, and counted contexts. Compilers no longer accept references, so the kernels are PTX.
#include "buffer.h"

// sample(to, x, y, level), fetch(to, index): read `image`.
// measure(to): its width, through a handle in a register.
// twice(x_bytes, y): doubles an element of `canvas`.
// report(to, word, number): its shape and arguments, as a Report.
static const char old_ptx[] = R"(
.version 7.0
.target sm_70
.address_size 64

.global .texref image;
.global .surfref canvas;

.visible .entry sample(.param .u64 to, .param .f32 x, .param .f32 y, .param .f32 level)
{
    .reg .f32 %f<7>;
    .reg .b64 %to;
    ld.param.u64 %to, [to];
    ld.param.f32 %f0, [x];
    ld.param.f32 %f1, [y];
    ld.param.f32 %f2, [level];
    tex.level.2d.v4.f32.f32 {%f3, %f4, %f5, %f6}, [image, {%f0, %f1}], %f2;
    st.global.f32 [%to], %f3;
    ret;
}

.visible .entry fetch(.param .u64 to, .param .u32 index)
{
    .reg .b32 %r<5>;
    .reg .b64 %to;
    ld.param.u64 %to, [to];
    ld.param.u32 %r0, [index];
    tex.1d.v4.u32.s32 {%r1, %r2, %r3, %r4}, [image, {%r0}];
    st.global.u32 [%to], %r1;
    ret;
}

.visible .entry measure(.param .u64 to)
{
    .reg .b32 %width;
    .reg .b64 %to, %handle;
    ld.param.u64 %to, [to];
    mov.u64 %handle, image;
    txq.width.b32 %width, [%handle];
    st.global.u32 [%to], %width;
    ret;
}

.visible .entry twice(.param .u32 x_bytes, .param .u32 y)
{
    .reg .b32 %x, %y, %value;
    ld.param.u32 %x, [x_bytes];
    ld.param.u32 %y, [y];
    suld.b.2d.b32.trap {%value}, [canvas, {%x, %y}];
    add.f32 %value, %value, %value;
    sust.b.2d.b32.trap [canvas, {%x, %y}], {%value};
    ret;
}

.visible .entry report(.param .u64 to, .param .u32 word, .param .f32 number)
{
    .reg .b32 %r<8>;
    .reg .b64 %to;
    ld.param.u64 %to, [to];
    mov.u32 %r0, %nctaid.x;
    mov.u32 %r1, %nctaid.y;
    mov.u32 %r2, %ntid.x;
    mov.u32 %r3, %ntid.y;
    mov.u32 %r4, %ntid.z;
    mov.u32 %r5, %dynamic_smem_size;
    ld.param.u32 %r6, [word];
    ld.param.b32 %r7, [number];
    st.global.v4.b32 [%to], {%r0, %r1, %r2, %r3};
    st.global.v4.b32 [%to+16], {%r4, %r5, %r6, %r7};
    ret;
}
)";

struct Report {
    uint32_t grid[2], block[3], shared_bytes, word;
    float number;
};

constexpr size_t WIDTH = 8, HEIGHT = 4;

// Set by start_old().
static CUmodule old;
static CUtexref image;

static void start_old() {
    start();
    old = load(old_ptx);
    CHECK(cuModuleGetTexRef(&image, old, "image"));
}

static float sample(float x, float y, float level = 0) {
    static float *texel = pinned<float>();
    void *arguments[] = {&texel, &x, &y, &level};
    CHECK(launch_one(function_in(old, "sample"), nullptr, arguments));
    CHECK(cuCtxSynchronize());
    return *texel;
}

static uint32_t fetch(uint32_t index) {
    CUdeviceptr word = new_word(0);
    void *arguments[] = {&word, &index};
    CHECK(launch_one(function_in(old, "fetch"), nullptr, arguments));
    return value_at(word);
}

// Makes each element base + 10 y + x.
static CUarray fill(CUarray array, float base) {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    float values[HEIGHT][WIDTH];
    CHECK(cuArray3DGetDescriptor(&shape, array));
    for (size_t i = 0; i < HEIGHT * WIDTH; i++)
        values[i / WIDTH][i % WIDTH] = base + i / WIDTH * 10 + i % WIDTH;
    CUDA_MEMCPY2D copy = {};
    copy.srcMemoryType = CU_MEMORYTYPE_HOST, copy.srcHost = values;
    copy.dstMemoryType = CU_MEMORYTYPE_ARRAY, copy.dstArray = array;
    copy.srcPitch = sizeof values[0];
    copy.WidthInBytes = shape.Width * sizeof(float), copy.Height = shape.Height;
    CHECK(cuMemcpy2D(&copy));
    CHECK(cuStreamSynchronize(nullptr));
    return array;
}

static CUarray filled_array(float base = 0, unsigned flags = 0) {
    CUarray array;
    CUDA_ARRAY3D_DESCRIPTOR shape = {WIDTH, HEIGHT, 0, CU_AD_FORMAT_FLOAT, 1, flags};
    CHECK(cuArray3DCreate(&array, &shape));
    return fill(array, base);
}

static void bind(CUarray array) { CHECK(cuTexRefSetArray(image, array, CU_TRSA_OVERRIDE_FORMAT)); }

CASE(a_reference_keeps_its_settings) {
    start();
    CUtexref reference;
    CUarray_format format;
    CUaddress_mode mode;
    CUfilter_mode filter;
    int channels, anisotropy;
    unsigned flags;
    float bias, low, high, color[4] = {1, 2, 3, 4}, seen[5] = {0, 0, 0, 0, 9};
    CHECK(cuTexRefCreate(&reference));
    CHECK(cuTexRefSetFormat(reference, CU_AD_FORMAT_SIGNED_INT16, 2));
    CHECK(cuTexRefSetAddressMode(reference, 0, CU_TR_ADDRESS_MODE_BORDER));
    CHECK(cuTexRefSetAddressMode(reference, 2, CU_TR_ADDRESS_MODE_MIRROR));
    CHECK(cuTexRefSetBorderColor(reference, color));
    CHECK(cuTexRefSetFilterMode(reference, CU_TR_FILTER_MODE_POINT));
    CHECK(cuTexRefSetMipmapFilterMode(reference, CU_TR_FILTER_MODE_LINEAR));
    CHECK(cuTexRefSetMipmapLevelBias(reference, 0.5f));
    CHECK(cuTexRefSetMipmapLevelClamp(reference, 1, 3));
    CHECK(cuTexRefSetMaxAnisotropy(reference, 4));
    CHECK(cuTexRefSetFlags(reference, CU_TRSF_NORMALIZED_COORDINATES));

    CHECK(cuTexRefGetFormat(&format, &channels, reference));
    EXPECT(format == CU_AD_FORMAT_SIGNED_INT16 && channels == 2);
    CHECK(cuTexRefGetAddressMode(&mode, reference, 0));
    EXPECT_EQ(mode, CU_TR_ADDRESS_MODE_BORDER);
    CHECK(cuTexRefGetAddressMode(&mode, reference, 2));
    EXPECT_EQ(mode, CU_TR_ADDRESS_MODE_MIRROR);
    CHECK(cuTexRefGetBorderColor(seen, reference));
    EXPECT(memcmp(seen, color, sizeof color) == 0 && seen[4] == 9);
    CHECK(cuTexRefGetFilterMode(&filter, reference));
    EXPECT_EQ(filter, CU_TR_FILTER_MODE_POINT);
    CHECK(cuTexRefGetMipmapFilterMode(&filter, reference));
    EXPECT_EQ(filter, CU_TR_FILTER_MODE_LINEAR);
    CHECK(cuTexRefGetMipmapLevelBias(&bias, reference));
    CHECK(cuTexRefGetMipmapLevelClamp(&low, &high, reference));
    EXPECT(bias == 0.5f && low == 1 && high == 3);
    CHECK(cuTexRefGetMaxAnisotropy(&anisotropy, reference));
    CHECK(cuTexRefGetFlags(&flags, reference));
    EXPECT(anisotropy == 4 && flags == CU_TRSF_NORMALIZED_COORDINATES);
    CHECK(cuTexRefDestroy(reference));
}

CASE(a_kernel_samples_the_bound_array) {
    start_old();
    CUarray array = filled_array(), seen;
    float color[4] = {-7};
    bind(array);
    CHECK(cuTexRefGetArray(&seen, image));
    EXPECT(seen == array);
    EXPECT(sample(3.5f, 2.5f) == 23);
    CHECK(cuTexRefSetFilterMode(image, CU_TR_FILTER_MODE_LINEAR));
    EXPECT(sample(4, 2.5f) == 23.5f);

    CHECK(cuTexRefSetFilterMode(image, CU_TR_FILTER_MODE_POINT));
    CHECK(cuTexRefSetFlags(image, CU_TRSF_NORMALIZED_COORDINATES));
    CHECK(cuTexRefSetAddressMode(image, 0, CU_TR_ADDRESS_MODE_WRAP));
    EXPECT(sample(1.3f, 0.3f) == 12);
    CHECK(cuTexRefSetAddressMode(image, 0, CU_TR_ADDRESS_MODE_BORDER));
    CHECK(cuTexRefSetBorderColor(image, color));
    EXPECT(sample(1.3f, 0.3f) == -7);

    CUdeviceptr width = new_word(0);
    void *arguments[] = {&width};
    CHECK(launch_one(function_in(old, "measure"), nullptr, arguments));
    EXPECT_EQ(value_at(width), WIDTH);
}

CASE(a_kernel_samples_the_levels_of_a_mipmap) {
    start_old();
    CUmipmappedArray mipmap, seen;
    CUarray level;
    CUDA_ARRAY3D_DESCRIPTOR shape = {WIDTH, HEIGHT, 0, CU_AD_FORMAT_FLOAT, 1, 0};
    CHECK(cuMipmappedArrayCreate(&mipmap, &shape, 3));
    for (unsigned n = 0; n < 3; n++) {
        CHECK(cuMipmappedArrayGetLevel(&level, mipmap, n));
        fill(level, 100 * n);
    }
    CHECK(cuTexRefSetMipmappedArray(image, mipmap, CU_TRSA_OVERRIDE_FORMAT));
    CHECK(cuTexRefGetMipmappedArray(&seen, image));
    EXPECT(seen == mipmap);
    CHECK(cuTexRefSetFlags(image, CU_TRSF_NORMALIZED_COORDINATES |
                                      CU_TRSF_DISABLE_TRILINEAR_OPTIMIZATION));
    CHECK(cuTexRefSetMipmapLevelClamp(image, 0, 2));
    EXPECT(sample(0.01f, 0.01f, 2) == 200);
    CHECK(cuTexRefSetMipmapLevelClamp(image, 0, 1));
    EXPECT(sample(0.01f, 0.01f, 2) == 100);
    CHECK(cuTexRefSetMipmapFilterMode(image, CU_TR_FILTER_MODE_LINEAR));
    EXPECT(sample(0.01f, 0.01f, 0.5f) == 50);
    CHECK(cuTexRefSetMipmapLevelBias(image, 1));
    EXPECT(sample(0.01f, 0.01f, 0) == 100);
}

CASE(a_kernel_fetches_from_linear_memory) {
    start_old();
    uint16_t values[64];
    for (uint16_t i = 0; i < 64; i++) values[i] = 1000 + i;
    CUdeviceptr memory = allocate(sizeof values), seen;
    upload(memory, values, sizeof values);
    CHECK(cuTexRefSetFlags(image, CU_TRSF_READ_AS_INTEGER));
    CHECK(cuTexRefSetAddress(nullptr, image, memory, sizeof values));
    CHECK(cuTexRefSetFormat(image, CU_AD_FORMAT_UNSIGNED_INT16, 1));
    CHECK(cuTexRefGetAddress(&seen, image));
    EXPECT_EQ(seen, memory);
    EXPECT_EQ(fetch(63), 1063);
    EXPECT_EQ(fetch(64), 0);

    size_t offset = 0;
    CHECK(cuTexRefSetAddress(&offset, image, memory + 20, 40));
    EXPECT_EQ(fetch(offset / sizeof values[0] + 19), 1029);
}

CASE(a_kernel_samples_pitched_memory) {
    start_old();
    size_t pitch;
    CUdeviceptr memory;
    CUDA_ARRAY_DESCRIPTOR shape = {WIDTH, HEIGHT, CU_AD_FORMAT_FLOAT, 1};
    float value = 2.5f;
    CHECK(cuMemAllocPitch(&memory, &pitch, WIDTH * sizeof value, HEIGHT, sizeof value));
    upload(memory + 3 * pitch + 5 * sizeof value, &value, sizeof value);
    CHECK(cuTexRefSetAddress2D(image, &shape, memory, pitch));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuTexRefSetAddress2D(image, &shape, memory + 4, pitch));
    EXPECT(sample(5.5f, 3.5f) == value);
}

CASE(a_queued_launch_keeps_what_was_bound) {
    start_old();
    CUarray arrays[] = {filled_array(100), filled_array(200)};
    CUstream stream = new_stream();
    CUfunction kernel = function_in(old, "sample");
    float *texels = pinned<float>(2), zero = 0;
    Gate gate(stream);
    for (int n = 0; n < 2; n++) {
        float *texel = texels + n;
        void *arguments[] = {&texel, &zero, &zero, &zero};
        bind(arrays[n]);
        CHECK(launch_one(kernel, stream, arguments));
    }
    gate.open();
    CHECK(cuStreamSynchronize(stream));
    EXPECT(texels[0] == 100 && texels[1] == 200);
}

CASE(a_kernel_changes_the_bound_surface) {
    start_old();
    CUsurfref canvas;
    CUarray array = filled_array(0, CUDA_ARRAY3D_SURFACE_LDST), seen;
    uint32_t x_bytes = 3 * sizeof(float), y = 2;
    void *arguments[] = {&x_bytes, &y};
    CHECK(cuModuleGetSurfRef(&canvas, old, "canvas"));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuSurfRefGetArray(&seen, canvas));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuSurfRefSetArray(canvas, filled_array(), 0));
    CHECK(cuSurfRefSetArray(canvas, array, 0));
    CHECK(cuSurfRefGetArray(&seen, canvas));
    EXPECT(seen == array);
    CHECK(launch_one(function_in(old, "twice"), nullptr, arguments));
    bind(array);
    EXPECT(sample(3.5f, 2.5f) == 46 && sample(4.5f, 2.5f) == 24);
}

CASE(mistakes_with_references_are_refused) {
    start_old();
    CUtexref reference;
    CUsurfref surface;
    CUarray array;
    CUdeviceptr address;
    EXPECT_ERROR(CUDA_ERROR_NOT_FOUND, cuModuleGetTexRef(&reference, old, "canvas"));
    EXPECT_ERROR(CUDA_ERROR_NOT_FOUND, cuModuleGetSurfRef(&surface, old, "image"));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuTexRefGetArray(&array, image));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuTexRefSetFormat(image, CU_AD_FORMAT_FLOAT, 3));
    for (int dimension : {-1, 3})
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                     cuTexRefSetAddressMode(image, dimension, CU_TR_ADDRESS_MODE_WRAP));
    bind(filled_array());
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuTexRefGetAddress(&address, image));
}

static CUfunction stage_report(Report *to, uint32_t word) {
    CUfunction kernel = function_in(old, "report");
    CHECK(cuFuncSetBlockShape(kernel, 4, 3, 2));
    CHECK(cuFuncSetSharedSize(kernel, 256));
    CHECK(cuParamSetv(kernel, 0, &to, sizeof to));
    CHECK(cuParamSeti(kernel, 8, word));
    CHECK(cuParamSetf(kernel, 12, 1.5f));
    CHECK(cuParamSetSize(kernel, 16));
    return kernel;
}

static void expect_report(const Report *seen, uint32_t grid_x, uint32_t grid_y, uint32_t word) {
    Report expected = {{grid_x, grid_y}, {4, 3, 2}, 256, word, 1.5f};
    EXPECT_BYTES(seen, &expected, sizeof expected);
}

CASE(a_function_keeps_its_shape_and_arguments) {
    start_old();
    Report *seen = pinned<Report>();
    CUfunction kernel = stage_report(seen, 7);
    CHECK(cuFuncSetBlockShape(affine, 1, 1, 1));
    CHECK(cuLaunch(kernel));
    CHECK(cuCtxSynchronize());
    expect_report(seen, 1, 1, 7);
    CHECK(cuParamSeti(kernel, 8, 9));
    CHECK(cuLaunchGrid(kernel, 5, 6));
    CHECK(cuStreamSynchronize(nullptr));
    expect_report(seen, 5, 6, 9);

    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuLaunchGrid(kernel, 0, 1));
}

CASE(an_old_launch_takes_its_place_in_a_stream) {
    start_old();
    Report *seen = pinned<Report>(2);
    CUstream stream = new_stream();
    Gate gate(stream);
    CHECK(cuLaunchGridAsync(stage_report(seen, 1), 2, 3, stream));
    CHECK(cuLaunchGridAsync(stage_report(seen + 1, 2), 3, 2, stream));
    linger();
    EXPECT_EQ(seen->word, 0);
    gate.open();
    CHECK(cuStreamSynchronize(stream));
    expect_report(seen, 2, 3, 1);
    expect_report(seen + 1, 3, 2, 2);
}

CASE(an_old_launch_reaches_textures_and_registered_memory) {
    start_old();
    Buffer memory(REGISTERED, 4 * KiB);
    float *texels = (float *)memory.host();
    CUdeviceptr to = memory.for_kernels();
    CUfunction kernel = function_in(old, "sample");
    texels[0] = 0;
    bind(filled_array());
    CHECK(cuParamSetTexRef(kernel, CU_PARAM_TR_DEFAULT, image));
    CHECK(cuFuncSetBlockShape(kernel, 1, 1, 1));
    CHECK(cuParamSetSize(kernel, 20));
    CHECK(cuParamSetv(kernel, 0, &to, sizeof to));
    float position[] = {1.5f, 3.5f, 0};
    CHECK(cuParamSetv(kernel, 8, position, sizeof position));
    CHECK(cuLaunch(kernel));
    CHECK(cuCtxSynchronize());
    EXPECT(texels[0] == 31);
}

CASE(a_context_ends_with_its_last_detachment) {
    start();
    CUcontext created, attached;
    CHECK(cuCtxCreate(&created, 0, device));
    CUdeviceptr word = new_word(5);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuCtxAttach(&attached, 1));
    CHECK(cuCtxAttach(&attached, 0));
    EXPECT(attached == created);
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuCtxDetach(context));
    CHECK(cuCtxDetach(attached));
    EXPECT(current_context() == created && value_at(word) == 5);
    CHECK(cuCtxDetach(created));
    EXPECT(current_context() == context);
    size_t size;
    EXPECT(cuMemGetAddressRange(nullptr, &size, word) != CUDA_SUCCESS);
}
