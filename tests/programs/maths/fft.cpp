// cuFFT, against transforms by the definition.
// build: -lcufft
#include <cufftXt.h>

#include "values.h"

using std::vector;
using Complex = std::complex<float>;

// The transform of one dense array of three dimensions.
template <class T> static Numbers reference(const T *input, int nx, int ny, int nz, int sign) {
    Numbers output(nx * ny * nz);
    for (size_t k = 0; k < output.size(); k++)
        for (size_t j = 0; j < output.size(); j++) {
            double turns = double(j / nz / ny * (k / nz / ny)) / nx +
                           double(j / nz % ny * (k / nz % ny)) / ny + double(j % nz * (k % nz)) / nz;
            output[k] += Number(input[j]) * std::polar(1.0, sign * 2 * M_PI * turns);
        }
    return output;
}

CASE(complex_transforms_go_both_ways_in_each_rank) {
    const int shapes[][3] = {{1, 1, 1}, {1, 1, 97}, {1, 6, 20}, {3, 4, 5}};
    for (auto [x, y, z] : shapes)
        for (int direction : {CUFFT_FORWARD, CUFFT_INVERSE}) {
            cufftHandle plan;
            CHECK(x > 1   ? cufftPlan3d(&plan, x, y, z, CUFFT_Z2Z)
                  : y > 1 ? cufftPlan2d(&plan, y, z, CUFFT_Z2Z)
                          : cufftPlan1d(&plan, z, CUFFT_Z2Z, 1));
            Numbers input = some<Number>(x * y * z);
            auto data = (cufftDoubleComplex *)upload(input);
            CHECK(cufftExecZ2Z(plan, data, data, direction));
            expect_near(download((Number *)data, input.size()),
                        reference(input.data(), x, y, z, direction), 1e-9);
            CHECK(cufftDestroy(plan));
        }
}

CASE(real_transforms_keep_half_and_pad_in_place) {
    for (int width : {6, 7})
        for (bool in_place : {false, true}) {
            const int height = 5, half = width / 2 + 1, pitch = in_place ? 2 * half : width;
            vector<float> input = some<float>(height * width), padded(height * 2 * half);
            for (int i = 0; i < height * width; i++) padded[i / width * pitch + i % width] = input[i];
            Numbers whole = reference(input.data(), 1, height, width, -1), expected;
            for (int i = 0; i < height * width; i++)
                if (i % width < half) expected.push_back(whole[i]);

            cufftHandle there, back;
            CHECK(cufftPlan2d(&there, height, width, CUFFT_R2C));
            CHECK(cufftPlan2d(&back, height, width, CUFFT_C2R));
            float *signal = upload(padded);
            auto spectrum = (cufftComplex *)(in_place ? signal : upload(padded));
            CHECK(cufftExecR2C(there, signal, spectrum));
            expect_near(download((Complex *)spectrum, expected.size()), expected, 1e-4);
            CHECK(cufftExecC2R(back, spectrum, signal));
            padded = download(signal, padded.size());
            for (int i = 0; i < height * width; i++)
                EXPECT(fabs(padded[i / width * pitch + i % width] / (height * width) - input[i]) < 1e-5);
        }
}

CASE(advanced_layouts_place_each_batch) {
    long long sizes[] = {2, 3}, from[] = {2, 4}, to[] = {2, 3};
    vector<Complex> input = some<Complex>(40), output = some<Complex>(14);
    Complex *on_output = upload(output);
    cufftHandle plan;
    size_t work;
    CHECK(cufftCreate(&plan));
    CHECK(cufftXtMakePlanMany(plan, 2, sizes, from, 2, 20, CUDA_C_32F, to, 1, 7, CUDA_C_32F, 2,
                              &work, CUDA_C_32F));
    CHECK(cufftXtExec(plan, upload(input), on_output, CUFFT_FORWARD));
    for (int batch = 0; batch < 2; batch++) {
        Complex dense[6];
        for (int i = 0; i < 6; i++) dense[i] = input[batch * 20 + (i / 3 * 4 + i % 3) * 2];
        Numbers expected = reference(dense, 1, 2, 3, -1);
        std::copy(expected.begin(), expected.end(), &output[batch * 7]);
    }
    expect_near(download(on_output, output.size()), output, 1e-4);
}

CASE(a_transform_keeps_its_place_in_its_stream) {
    cufftHandle plan;
    Gate gate;
    auto data = (cufftComplex *)upload<Complex>({1, 2});
    CHECK(cufftPlan1d(&plan, 2, CUFFT_C2C, 1));
    CHECK(cufftSetStream(plan, gate.stream));
    CHECK(cufftExecC2C(plan, data, data, CUFFT_FORWARD));
    CHECK(cudaDeviceSynchronize());
    gate.close();
    CHECK(cudaMemsetAsync(data, 0, sizeof *data, gate.stream));
    CHECK(cufftExecC2C(plan, data, data, CUFFT_FORWARD));
    gate.is_open = true;
    expect_near(download((Complex *)data, 2), vector{-1., 1.}, 1e-6);
}

CASE(bad_plans_are_refused) {
    cufftHandle plan;
    EXPECT_ERROR(CUFFT_INVALID_SIZE, cufftPlan1d(&plan, -4, CUFFT_C2C, 1));
    EXPECT_ERROR(CUFFT_INVALID_PLAN, cufftSetStream(12345, nullptr));
}
