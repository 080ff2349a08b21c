// What the CPU device's libraries refuse, where NVIDIA's would compute or fault.
// build: -lcublas -lcufft -lcurand
#include <cublas_v2.h>
#include <cufft.h>
#include <curand.h>

#include <climits>

#include "../values.h"

const cublasOperation_t N = CUBLAS_OP_N;

CASE(sizes_beyond_the_buffer_get_the_librarys_code) {
    cublasHandle_t handle;
    cufftHandle plan;
    curandGenerator_t generator;
    float *a = upload(some<float>(16)), one = 1;
    CHECK(cublasCreate(&handle));
    for (int n : {5, INT_MAX})
        EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE,
                     cublasSgemm(handle, N, N, n, n, n, &one, a, n, a, n, &one, a, n));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE,
                 cublasSgemmStridedBatched(handle, N, N, 1, 1, 1, &one, a, 1, LLONG_MAX, a, 1, 0,
                                           &one, a, 1, 1, 3));
    EXPECT_ERROR(CUFFT_INVALID_SIZE, cufftPlan3d(&plan, INT_MAX, INT_MAX, INT_MAX, CUFFT_C2C));
    CHECK(cufftPlan1d(&plan, 9, CUFFT_C2C, 1));
    EXPECT_ERROR(CUFFT_INVALID_VALUE, cufftExecC2C(plan, (cufftComplex *)a, (cufftComplex *)a, 1));
    CHECK(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_DEFAULT));
    for (size_t n : {size_t(17), SIZE_MAX})
        EXPECT_ERROR(CURAND_STATUS_OUT_OF_RANGE, curandGenerateUniform(generator, a, n));
    CHECK(cudaDeviceSynchronize());
}

CASE(a_stray_address_in_a_list_is_a_fault) {
    cublasHandle_t handle;
    float **list = upload<float *>({(float *)4096}), one = 1;
    CHECK(cublasCreate(&handle));
    CHECK(cublasSgemmBatched(handle, N, N, 1, 1, 1, &one, list, 1, list, 1, &one, list, 1, 1));
    EXPECT_ERROR(cudaErrorIllegalAddress, cudaDeviceSynchronize());
}

CASE(integers_and_other_generators_are_not_supported) {
    cublasHandle_t handle;
    curandGenerator_t generator;
    int *a = upload<int>({1}), one = 1;
    CHECK(cublasCreate(&handle));
    EXPECT_ERROR(CUBLAS_STATUS_NOT_SUPPORTED,
                 cublasGemmEx(handle, N, N, 1, 1, 4, &one, a, CUDA_R_8I, 1, a, CUDA_R_8I, 4, &one, a,
                              CUDA_R_32I, 1, CUBLAS_COMPUTE_32I, CUBLAS_GEMM_DEFAULT));
    EXPECT_ERROR(CURAND_STATUS_ARCH_MISMATCH, curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_MTGP32));
}
