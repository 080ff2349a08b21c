// What Margay adds to cuBLAS and cuBLASLt: its checks, its deferral, and its own routines.
// build: -lcublas -lcublasLt
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <thread>
#include <vector>

#include "check.h"

const int side = 4, count = side * side;
const float zero = 0, one = 1, two = 2;

static float *filled(float value, int length = count) {
    float *matrix;
    CHECK(cudaMalloc(&matrix, length * sizeof *matrix));
    CHECK(cublasSetVector(length, sizeof value, std::vector<float>(length, value).data(), 1, matrix, 1));
    return matrix;
}

static float first(const float *matrix) {
    float value;
    CHECK(cudaMemcpy(&value, matrix, sizeof value, cudaMemcpyDeviceToHost));
    return value;
}

struct Product {
    cublasHandle_t handle;
    float *a, *b, *c;

    Product() {
        CHECK(cublasCreate(&handle));
        a = filled(1), b = filled(2), c = filled(0);
    }

    cublasStatus_t run(const float *left, int lda = side, float alpha = 1) const {
        return cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, &alpha, left, lda, b, side, &zero, c, side);
    }

    cublasStatus_t run(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t layout, const float *alpha = &one,
                       const float *beta = &zero, const cublasLtMatmulAlgo_t *algo = nullptr) const {
        return cublasLtMatmul(cublasLtHandle_t(handle), operation, alpha, a, layout, b, layout, beta, c, layout, c, layout,
                              algo, nullptr, 0, nullptr);
    }
};

CASE(bad_memory_is_refused_by_the_call_itself_even_after_repeats) {
    Product product;
    float *short_one = filled(1, count - 1), *freed = filled(1);
    alignas(256) static float pageable[count];
    for (const float *good : {product.a, freed, freed}) CHECK(product.run(good));
    CHECK(cudaFree(freed));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, product.run(short_one));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, product.run(pageable));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, product.run(product.a, INT_MAX));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, cublasSscal_64(product.handle, INT64_MAX, &one, product.a, INT64_MAX));
    EXPECT(first(product.c) == 8);
    EXPECT(product.run(freed) != CUBLAS_STATUS_SUCCESS || cudaDeviceSynchronize() != cudaSuccess);
}

CASE(what_has_been_destroyed_is_refused) {
    Product product;
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cublasSetStream(product.handle, stream));
    for (int round = 0; round < 2; round++) CHECK(product.run(product.a));
    CHECK(cudaStreamDestroy(stream));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, product.run(product.a));
    CHECK(cublasDestroy(product.handle));
    EXPECT_ERROR(CUBLAS_STATUS_NOT_INITIALIZED, product.run(product.a));
    CHECK(cudaDeviceSynchronize());
}

CASE(a_descriptor_in_the_callers_memory_is_a_value) {
    Product product;
    cublasLtMatmulDescOpaque_t on_host, on_device;
    cublasLtMatrixLayoutOpaque_t layout;
    CHECK(cublasLtMatrixLayoutInit(&layout, CUDA_R_32F, side, side, side));
    CHECK(cublasLtMatmulDescInit(&on_host, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    on_device = on_host;
    int32_t mode = CUBLASLT_POINTER_MODE_DEVICE;
    CHECK(cublasLtMatmulDescSetAttribute(&on_device, CUBLASLT_MATMUL_DESC_POINTER_MODE, &mode, sizeof mode));
    CHECK(product.run(&on_device, &layout, filled(3), filled(0)));
    EXPECT(first(product.c) == 24);
    CHECK(product.run(&on_host, &layout));
    EXPECT(first(product.c) == 8);
    cublasLtMatmulDescOpaque_t never_set = {};
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, product.run(&never_set, &layout));
}

CASE(strided_vectors_and_matrices_are_copied) {
    float host[12], back[12] = {}, *device = filled(-1, 12);
    for (int i = 0; i < 12; i++) host[i] = i;
    CHECK(cublasSetMatrix(2, 3, sizeof(float), host, 4, device, 3));
    CHECK(cublasGetVector(4, sizeof(float), device, 2, back, 3));
    const float expected[12] = {0, 0, 0, -1, 0, 0, 5, 0, 0, 8, 0, 0};
    EXPECT_BYTES(back, expected, sizeof back);
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, cublasSetVector(1, sizeof(float), host, 0, device, 1));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, cublasSetVector_64(INT64_MAX, 8, host, 8, device, 8));
}

CASE(managed_memory_is_read_and_written) {
    Product product;
    CHECK(cudaMallocManaged(&product.c, count * sizeof(float)));
    for (float value : {1, 2, 3}) {
        product.c[0] = value;
        CHECK(cublasSscal(product.handle, count, &two, product.c, 1));
        CHECK(cudaDeviceSynchronize());
        EXPECT(product.c[0] == 2 * value);
    }
}

CASE(another_thread_passes_a_blocked_backlog_of_products) {
    static std::atomic<bool> open;
    Product product;
    cudaStream_t stream, other;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    CHECK(cublasSetStream(product.handle, stream));
    CHECK(cudaLaunchHostFunc(stream, [](void *) { while (!open) usleep(1000); }, nullptr));
    std::atomic<int> queued{0};
    std::thread opener([&] {
        while (queued < 1100) usleep(1000);
        CHECK(cudaStreamSynchronize(other));
        open = true;
    });
    for (; queued < 2000; queued++) CHECK(product.run(product.a, side, queued + 1));
    opener.join();
    CHECK(cudaStreamSynchronize(stream));
    EXPECT(first(product.c) == 8 * 2000);
}

CASE(each_device_has_its_own_handle) {
    int devices;
    CHECK(cudaGetDeviceCount(&devices));
    std::vector<Product> products;
    for (int device = 0; device < devices; device++) {
        CHECK(cudaSetDevice(device));
        products.emplace_back();
    }
    for (int round = 1; round <= 3; round++)
        for (int device = 0; device < devices; device++) {
            CHECK(cudaSetDevice(device));
            CHECK(products[device].run(products[device].a, side, round + device));
            EXPECT(first(products[device].c) == 8 * (round + device));
        }
    for (const Product &product : products) CHECK(cublasDestroy(product.handle));
}

// What a framework does for each product.
CASE(steady_loop) {
    Product product;
    for (int round = 0; round < 10; round++) {
        if (round == 3) fputs("loop\n", stderr);
        CHECK(cublasSetStream(product.handle, nullptr));
        CHECK(cublasSetMathMode(product.handle, CUBLAS_DEFAULT_MATH));
        CHECK(product.run(round % 2 ? product.a : product.b, side, round + 1));
        cublasLtMatmulDesc_t operation;
        cublasLtMatrixLayout_t layout;
        cublasLtMatmulPreference_t preference;
        cublasLtMatmulHeuristicResult_t best;
        int32_t transposed = CUBLAS_OP_T, found;
        float alpha = round + 1;
        CHECK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
        CHECK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed));
        CHECK(cublasLtMatrixLayoutCreate(&layout, CUDA_R_32F, side, side, side));
        CHECK(cublasLtMatmulPreferenceCreate(&preference));
        CHECK(cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t(product.handle), operation, layout, layout, layout, layout,
                                             preference, 1, &best, &found));
        EXPECT_EQ(found, 1);
        CHECK(product.run(operation, layout, &alpha, &zero, &best.algo));
        CHECK(cublasLtMatmulPreferenceDestroy(preference));
        CHECK(cublasLtMatrixLayoutDestroy(layout));
        CHECK(cublasLtMatmulDescDestroy(operation));
    }
    fputs("loop\n", stderr);
    EXPECT(first(product.c) == 80);
}
