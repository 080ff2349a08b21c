/* What nvcc gives every CUDA source file unasked, and clang does not. */
#pragma clang system_header

#define __MARGAY_CC__ 1

/* clang has no managed variables for CUDA. It compiles them as device variables, and `margay cc`
 * finds them by this section in the compiler's output and completes them. */
#undef __managed__
#define __managed__ __attribute__((device, section("margay.managed")))

/* Host overloads of min and max. Mixed arguments follow the usual arithmetic conversions. */
#define __MARGAY_MIN_MAX(Result, Left, Right)                                                     \
    static inline __host__ Result min(Left a, Right b) {                                          \
        return (Result)b < (Result)a || a != a ? (Result)b : (Result)a;                           \
    }                                                                                             \
    static inline __host__ Result max(Left a, Right b) {                                          \
        return (Result)b > (Result)a || a != a ? (Result)b : (Result)a;                           \
    }
#define __MARGAY_MIN_MAX_PAIR(Narrow, Wide) \
    __MARGAY_MIN_MAX(Narrow, Narrow, Narrow) \
    __MARGAY_MIN_MAX(Wide, Wide, Wide)       \
    __MARGAY_MIN_MAX(Wide, Narrow, Wide)     \
    __MARGAY_MIN_MAX(Wide, Wide, Narrow)

__MARGAY_MIN_MAX_PAIR(int, unsigned int)
__MARGAY_MIN_MAX_PAIR(long, unsigned long)
__MARGAY_MIN_MAX_PAIR(long long, unsigned long long)
__MARGAY_MIN_MAX_PAIR(float, double)

#undef __MARGAY_MIN_MAX_PAIR
#undef __MARGAY_MIN_MAX

/* clang declares these for the device, and never defines them. */
static inline __device__ double nan(const char *) { return __builtin_nan(""); }
static inline __device__ float nanf(const char *) { return __builtin_nanf(""); }
