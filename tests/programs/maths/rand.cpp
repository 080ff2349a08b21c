// cuRAND's host API, against the generators in the header of its device API.
// build: -lcurand
#include <cuda_runtime.h>
#define QUALIFIERS static inline
#include <curand_kernel.h>

#include "values.h"

using std::vector;
const size_t LANES = 4096;

static curandGenerator_t seeded(unsigned long long seed) {
    curandGenerator_t generator;
    CHECK(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_DEFAULT));
    CHECK(curandSetPseudoRandomGeneratorSeed(generator, seed));
    return generator;
}

// The state whose next result the default ordering puts at `index`.
static curandState state_at(unsigned long long seed, unsigned long long index) {
    curandState state;
    curand_init(seed, index % LANES, index / LANES, &state);
    return state;
}

CASE(xorwow_continues_across_calls_from_any_offset) {
    const unsigned long long seed = 0x123456789abc, offset = 5'000'000'000'003;
    curandGenerator_t generator = seeded(seed);
    unsigned *bits = upload(vector<unsigned>(10000));
    CHECK(curandSetGeneratorOffset(generator, offset));
    CHECK(curandGenerate(generator, bits, 1000));
    CHECK(curandGenerate(generator, bits + 1000, 9000));
    vector<unsigned> values = download(bits, 10000);
    for (size_t i = 0; i < values.size(); i += 97) {
        curandState state = state_at(seed, offset + i);
        EXPECT_EQ(values[i], curand(&state));
    }
}

CASE(distributions_are_those_of_the_device_api) {
    float *singles = upload(vector<float>(64));
    double *doubles = upload(vector<double>(64));
    vector<double> uniform, fine, normal, log_normal;
    for (size_t i = 0; i < 32; i++) {
        curandState a = state_at(7, i), b = a, c = a, d = a;
        uniform.push_back(curand_uniform(&a));
        fine.push_back(curand_uniform_double(&b));
        for (int half = 0; half < 2; half++) {
            normal.push_back(3 + 2 * curand_normal(&c));
            log_normal.push_back(curand_log_normal_double(&d, 1, 0.5));
        }
    }
    CHECK(curandGenerateUniform(seeded(7), singles, 32));
    expect_near(download(singles, 32), uniform, 0);
    CHECK(curandGenerateUniformDouble(seeded(7), doubles, 32));
    expect_near(download(doubles, 32), fine, 0);
    CHECK(curandGenerateNormal(seeded(7), singles, 64, 3, 2));
    expect_near(download(singles, 64), normal, 1e-4);
    CHECK(curandGenerateLogNormalDouble(seeded(7), doubles, 64, 1, 0.5));
    expect_near(download(doubles, 64), log_normal, 1e-9);
    EXPECT_ERROR(CURAND_STATUS_LENGTH_NOT_MULTIPLE, curandGenerateNormal(seeded(7), singles, 3, 0, 1));
}

CASE(sobol_points_are_the_published_ones) {
    curandGenerator_t generator;
    double *points = upload(vector<double>(24));
    CHECK(curandCreateGenerator(&generator, CURAND_RNG_QUASI_SOBOL64));
    CHECK(curandSetQuasiRandomGeneratorDimensions(generator, 3));
    CHECK(curandGenerateUniformDouble(generator, points, 24));
    vector<double> eighths = {0, 4, 6, 2, 3, 7, 5, 1, 0, 4, 2, 6, 3, 7, 1, 5, 0, 4, 2, 6, 5, 1, 7, 3};
    for (double &value : eighths) value /= 8;
    expect_near(download(points, 24), eighths, 1e-15);
    EXPECT_ERROR(CURAND_STATUS_LENGTH_NOT_MULTIPLE, curandGenerateUniformDouble(generator, points, 4));
    EXPECT_ERROR(CURAND_STATUS_OUT_OF_RANGE, curandSetQuasiRandomGeneratorDimensions(generator, 20001));
    EXPECT_ERROR(CURAND_STATUS_TYPE_ERROR, curandSetPseudoRandomGeneratorSeed(generator, 1));
}

CASE(direction_vectors_give_the_device_api_the_same_points) {
    const unsigned dimensions = 20000, offset = 1234567;
    curandDirectionVectors32_t *vectors;
    curandGenerator_t generator;
    float *on_device = upload(vector<float>(2 * dimensions));
    CHECK(curandGetDirectionVectors32(&vectors, CURAND_DIRECTION_VECTORS_32_JOEKUO6));
    CHECK(curandCreateGenerator(&generator, CURAND_RNG_QUASI_SOBOL32));
    CHECK(curandSetQuasiRandomGeneratorDimensions(generator, dimensions));
    CHECK(curandSetGeneratorOffset(generator, offset));
    CHECK(curandGenerateUniform(generator, on_device, 2 * dimensions));
    vector<float> expected;
    for (unsigned dimension = 0; dimension < dimensions; dimension++) {
        curandStateSobol32_t state;
        curand_init(vectors[dimension], offset, &state);
        for (int i = 0; i < 2; i++) expected.push_back(curand_uniform(&state));
    }
    expect_near(download(on_device, expected.size()), expected, 0);
}
