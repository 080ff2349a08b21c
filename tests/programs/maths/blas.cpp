// cuBLAS and cuBLASLt, against products by the definition.
// build: -lcublas -lcublasLt
#include <cublasLt.h>
#include <cublas_v2.h>

#include "values.h"

using std::vector;
using Complex = std::complex<float>;
const cublasOperation_t N = CUBLAS_OP_N, T = CUBLAS_OP_T, C = CUBLAS_OP_C;

static cublasHandle_t fresh_handle() {
    cublasHandle_t handle;
    CHECK(cublasCreate(&handle));
    return handle;
}

template <class V>
static void reference(cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, V alpha,
                      const V *a, int lda, const V *b, int ldb, V beta, V *c, int ldc) {
    auto at = [](const V *matrix, int ld, cublasOperation_t op, int row, int column) {
        Number value(op == N ? matrix[row + column * ld] : matrix[column + row * ld]);
        return op == C ? std::conj(value) : value;
    };
    for (int i = 0; i < m; i++)
        for (int j = 0; j < n; j++) {
            Number sum;
            for (int l = 0; l < k; l++) sum += at(a, lda, op_a, i, l) * at(b, ldb, op_b, l, j);
            c[i + j * ldc] = narrow<V>(Number(alpha) * sum + Number(beta) * Number(c[i + j * ldc]));
        }
}

// `Own` is cuBLAS's name for `V`.
template <class V, class Own, class Gemm> static void check_gemm(Gemm gemm) {
    cublasHandle_t handle = fresh_handle();
    const int m = 5, n = 7, k = 9, lda = 11, ldb = 12, ldc = 6;
    vector<V> a = some<V>(lda * k), b = some<V>(ldb * k), scales = some<V>(2);
    Own *on_a = (Own *)upload(a), *on_b = (Own *)upload(b), *own_scales = (Own *)scales.data();
    for (auto op_a : {N, T, C})
        for (auto op_b : {N, T, C}) {
            vector<V> c = some<V>(ldc * n);
            V *on_c = upload(c);
            CHECK(gemm(handle, op_a, op_b, m, n, k, own_scales, on_a, lda, on_b, ldb,
                       own_scales + 1, (Own *)on_c, ldc));
            reference(op_a, op_b, m, n, k, scales[0], a.data(), lda, b.data(), ldb, scales[1],
                      c.data(), ldc);
            expect_near(download(on_c, c.size()), c, 1e-4);
        }
}

CASE(gemm_multiplies_in_each_type_and_orientation_and_leaves_the_padding) {
    check_gemm<float, float>(cublasSgemm);
    check_gemm<double, double>(cublasDgemm);
    check_gemm<Complex, cuComplex>(cublasCgemm);
    check_gemm<Number, cuDoubleComplex>(cublasZgemm);
}

CASE(what_a_zero_multiplies_is_not_read) {
    cublasHandle_t handle = fresh_handle();
    const float zero = 0, two = 2;
    float *nan = upload<float>({NAN}), *three = upload<float>({3}), *c = upload<float>({NAN});
    CHECK(cublasSgemm(handle, N, N, 1, 1, 1, &two, three, 1, three, 1, &zero, c, 1));
    CHECK(cublasSgemm(handle, N, N, 1, 1, 1, &zero, nan, 1, nan, 1, &two, c, 1));
    EXPECT(download(c, 1)[0] == 36);
}

CASE(batches_are_found_by_stride_and_by_list) {
    cublasHandle_t handle = fresh_handle();
    const double alpha = 2, beta = -1;
    vector<double> a = some<double>(30), b = some<double>(6), c = some<double>(15);
    double *on_a = upload(a), *on_b = upload(b), *strided = upload(c), *listed = upload(c);
    CHECK(cublasDgemmStridedBatched(handle, N, N, 2, 2, 3, &alpha, on_a, 2, 10, on_b, 3, 0, &beta,
                                    strided, 2, 5, 3));
    CHECK(cublasDgemmBatched(handle, N, N, 2, 2, 3, &alpha,
                             upload<double *>({on_a + 20, on_a, on_a + 10}), 2,
                             upload<double *>({on_b, on_b, on_b}), 3, &beta,
                             upload<double *>({listed + 10, listed, listed + 5}), 2, 3));
    for (int i = 0; i < 3; i++)
        reference(N, N, 2, 2, 3, alpha, &a[10 * i], 2, b.data(), 3, beta, &c[5 * i], 2);
    expect_near(download(strided, 15), c, 0);
    expect_near(download(listed, 15), c, 0);
}

CASE(narrow_formats_are_multiplied_with_single_factors) {
    cublasHandle_t handle = fresh_handle();
    const float alpha = 2, beta = 0;
    // 1.5 and -3, then 2 * (1.5 * 1.5 + 3 * 3) = 22.5.
    struct { cudaDataType type; uint16_t x, y, result; } formats[] = {
        {CUDA_R_16F, 0x3e00, 0xc200, 0x4da0}, {CUDA_R_16BF, 0x3fc0, 0xc040, 0x41b4}};
    for (auto [type, x, y, result] : formats) {
        uint16_t *a = upload<uint16_t>({x, y}), *c = upload<uint16_t>({0});
        CHECK(cublasGemmEx(handle, N, N, 1, 1, 2, &alpha, a, type, 1, a, type, 2, &beta, c, type, 1,
                           CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
        EXPECT_EQ(download(c, 1)[0], result);
    }
}

CASE(vectors_have_strides_of_either_sign) {
    cublasHandle_t handle = fresh_handle();
    float *x = upload<float>({1, 9, 2, 9, 3}), *y = upload<float>({10, 20, 30}), result;
    const float one = 1, two = 2;
    CHECK(cublasSaxpy(handle, 3, &two, x, -2, y, 1));
    CHECK(cublasSscal(handle, 2, &two, y, 2));
    expect_near(download(y, 3), vector{32., 24., 64.}, 0);
    CHECK(cublasSdot(handle, 3, x, 2, y, 1, &result));
    EXPECT(result == 32 + 48 + 192);
    CHECK(cublasSnrm2(handle, 2, y, 1, &result));
    EXPECT(fabs(result - 40) < 1e-5);
    CHECK(cublasSgemv(handle, T, 1, 2, &one, x, 2, y + 2, 1, &two, y, -1));
    expect_near(download(y, 2), vector{64. + 128, 48. + 64}, 0);
    CHECK(cublasScopy(handle, 3, x, 2, y, -1));
    float back[5] = {};
    CHECK(cublasGetVector(3, sizeof(float), y, 1, back, 2));
    expect_near(vector(back, back + 5), vector{3., 0., 2., 0., 1.}, 0);
    CHECK(cublasSetMatrix(1, 2, sizeof(float), back, 4, x, 3));
    expect_near(download(x, 5), vector{3., 9., 2., 1., 3.}, 0);

    auto z = (cuComplex *)upload<Complex>({{1, 2}});
    cuComplex plain, conjugated;
    CHECK(cublasCdotu(handle, 1, z, 1, z, 1, &plain));
    CHECK(cublasCdotc(handle, 1, z, 1, z, 1, &conjugated));
    EXPECT(plain.x == -3 && plain.y == 4 && conjugated.x == 5 && conjugated.y == 0);
}

CASE(host_factors_are_read_by_the_call_and_device_factors_by_the_stream) {
    cublasHandle_t handle = fresh_handle();
    float *x = upload<float>({1, 2}), *factor = upload<float>({0}), three = 3;
    Gate gate;
    CHECK(cublasSetStream(handle, gate.stream));
    auto work = [&] {
        CHECK(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_HOST));
        CHECK(cublasSscal(handle, 2, &three, x, 1));
        CHECK(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_DEVICE));
        CHECK(cublasSdot(handle, 2, x, 1, x, 1, factor));
        CHECK(cublasSscal(handle, 2, factor, x, 1));
    };
    // A first call may wait, to load its kernel.
    work();
    expect_near(download(x, 2), vector{135., 270.}, 0);
    x = upload<float>({1, 0});
    gate.close();
    work();
    three = 100;
    float early;
    CHECK(cudaMemcpy(&early, x, sizeof early, cudaMemcpyDeviceToHost));
    EXPECT(early == 1);
    gate.is_open = true;
    expect_near(download(x, 2), vector{27., 0.}, 0);
}

CASE(a_captured_routine_runs_at_each_launch) {
    cublasHandle_t handle = fresh_handle();
    float *x = upload<float>({1}), two = 2;
    cudaStream_t stream = Gate().stream;
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    CHECK(cublasSetStream(handle, stream));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cublasSscal(handle, 1, &two, x, 1));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&exec, graph, 0));
    CHECK(cudaGraphDestroy(graph));
    for (int i = 0; i < 3; i++) CHECK(cudaGraphLaunch(exec, stream));
    EXPECT(download(x, 1)[0] == 8);
}

CASE(bad_sizes_are_invalid) {
    cublasHandle_t handle = fresh_handle();
    float *a = upload(some<float>(16)), one = 1;
    auto gemm = [&](cublasOperation_t op, int m, int lda) {
        return cublasSgemm(handle, op, N, m, 2, 2, &one, a, lda, a, 2, &one, a + 8, 4);
    };
    CHECK(gemm(N, 0, 1));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, gemm(N, -1, 4));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, gemm(N, 4, 3));
    EXPECT_ERROR(CUBLAS_STATUS_INVALID_VALUE, gemm(cublasOperation_t(3), 2, 2));
}

CASE(lt_adds_a_bias_and_applies_an_activation) {
    cublasLtHandle_t handle;
    CHECK(cublasLtCreate(&handle));
    const int m = 4, n = 3, k = 8;
    const float alpha = 0.5, beta = 1;
    vector<float> a = some<float>(k * m), b = some<float>(k * n), c = some<float>(m * n);
    vector<float> bias = some<float>(m), sum = c;
    reference(T, N, m, n, k, alpha, a.data(), k, b.data(), k, beta, sum.data(), m);
    float *on_bias = upload(bias), *d = upload(c);

    cublasLtMatrixLayout_t of_a, of_b, of_c;
    cublasLtMatmulDesc_t operation;
    cublasLtMatmulPreference_t preference;
    CHECK(cublasLtMatrixLayoutCreate(&of_a, CUDA_R_32F, k, m, k));
    CHECK(cublasLtMatrixLayoutCreate(&of_b, CUDA_R_32F, k, n, k));
    CHECK(cublasLtMatrixLayoutCreate(&of_c, CUDA_R_32F, m, n, m));
    CHECK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    CHECK(cublasLtMatmulPreferenceCreate(&preference));
    auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
        CHECK(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, T);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, on_bias);
    for (auto epilogue : {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS,
                          CUBLASLT_EPILOGUE_RELU_BIAS, CUBLASLT_EPILOGUE_GELU}) {
        set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
        cublasLtMatmulHeuristicResult_t choice;
        int count = 0;
        CHECK(cublasLtMatmulAlgoGetHeuristic(handle, operation, of_a, of_b, of_c, of_c, preference,
                                             1, &choice, &count));
        EXPECT_EQ(count, 1);
        CHECK(cublasLtMatmul(handle, operation, &alpha, upload(a), of_a, upload(b), of_b, &beta,
                             upload(c), of_c, d, of_c, &choice.algo, nullptr, 0, nullptr));
        vector<double> expected;
        for (int i = 0; i < m * n; i++) {
            double x = sum[i] + (epilogue & CUBLASLT_EPILOGUE_BIAS ? bias[i % m] : 0);
            if (epilogue & CUBLASLT_EPILOGUE_RELU) x = fmax(x, 0);
            if (epilogue & CUBLASLT_EPILOGUE_GELU) x *= erfc(-x / sqrt(2)) / 2;
            expected.push_back(x);
        }
        expect_near(download(d, m * n), expected, 1e-3);
    }
    CHECK(cublasLtMatmulDescDestroy(operation));
    CHECK(cublasLtDestroy(handle));
}
