// Predicates on a function's type. The test writes one assertion from each entry of the call table.

// A number, enumeration or structure of this size.
template <unsigned Size, bool Floating = false> struct Plain {
    template <class T>
    static constexpr bool fits =
        sizeof(T) == Size && !__is_pointer(T) && __is_same(T, float) == Floating;
};

template <class Wanted> struct Exactly {
    template <class T> static constexpr bool fits = __is_same(T, Wanted);
};

struct AnyPointer {
    template <class T> static constexpr bool fits = __is_pointer(T);
};

// Eight bytes that the host never follows, though C may declare them as a pointer.
struct Word {
    template <class T> static constexpr bool fits = sizeof(T) == 8;
};

// C's `void *` says nothing about what it points to, so it fits every pointee.
template <class Pointee, bool Written> struct Pointer {
    template <class T> static constexpr bool check() {
        using Target = __remove_pointer(T);
        if constexpr (!__is_pointer(T) || (Written && __is_const(Target))) return false;
        else if constexpr (__is_void(Target)) return true;
        else return Pointee::template fits<__remove_cv(Target)>;
    }
    template <class T> static constexpr bool fits = check<T>();
};

template <class... Wanted, class Result, class... Actual>
constexpr bool takes(Result (*)(Actual...)) {
    if constexpr (sizeof...(Wanted) != sizeof...(Actual)) return false;
    else return (Wanted::template fits<Actual> && ...);
}
