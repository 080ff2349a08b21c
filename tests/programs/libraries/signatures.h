// The libraries' headers, and the classes of type that the tables speak of.
#include <cublasLt.h>
#include <cublasXt.h>
#include <cublas_v2.h>
#include <cudnn.h>
#include <cufftXt.h>
#include <curand.h>
#include <cusolverDn.h>
#include <cusolverRf.h>
#include <cusolverSp.h>
#include <cusolverSp_LOWLEVEL_PREVIEW.h>
#include <cusparse.h>

#include <type_traits>

using std::is_same_v;
template <class T> using Bare = std::remove_cv_t<T>;
template <class T> using Pointee = std::remove_pointer_t<T>;
template <class T> constexpr size_t size_of = sizeof(T);
template <> constexpr size_t size_of<void> = 0;

// The type of a function's one parameter, in which an array has become a pointer.
template <class T> T only(void (*)(T));
template <class Function> using Only = decltype(only((Function *)nullptr));

template <size_t N> struct Signed {
    template <class T>
    static constexpr bool fits =
        (std::is_enum_v<T> || (std::is_integral_v<T> && std::is_signed_v<T>)) && size_of<T> == N;
};

template <size_t N> struct Unsigned {
    template <class T> static constexpr bool fits = std::is_unsigned_v<T> && size_of<T> == N;
};

template <size_t N> struct Float {
    template <class T> static constexpr bool fits = std::is_floating_point_v<T> && size_of<T> == N;
};

template <size_t N> struct Opaque {
    template <class T> static constexpr bool fits = std::is_class_v<T> && size_of<T> == N;
};

// cuSPARSE has a second type for a descriptor that it does not change.
template <class Own> struct Handle {
    template <class T> static constexpr bool fits = is_same_v<T, Own> || is_same_v<T, const Pointee<Own> *>;
};

struct Address {
    template <class T> static constexpr bool fits = std::is_pointer_v<T>;
};

struct Bytes {
    template <class T> static constexpr bool fits = size_of<T> <= 1;
};

struct Anything {
    template <class T> static constexpr bool fits = true;
};

struct Nothing {
    template <class T> static constexpr bool fits = is_same_v<T, void>;
};

struct Status {
    template <class T>
    static constexpr bool fits = is_same_v<T, cublasStatus_t> || is_same_v<T, cufftResult> ||
                                 is_same_v<T, curandStatus_t> || is_same_v<T, cudnnStatus_t> ||
                                 is_same_v<T, cusparseStatus_t> || is_same_v<T, cusolverStatus_t>;
};

template <class Target> struct Pointer {
    template <class T>
    static constexpr bool fits = std::is_pointer_v<T> && Target::template fits<Bare<Pointee<T>>>;
};

template <class Target> struct Written {
    template <class T>
    static constexpr bool fits = Pointer<Target>::template fits<T> && !std::is_const_v<Pointee<T>>;
};
