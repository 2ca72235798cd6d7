// Casts items of type FROM to type TO as NumPy does, or with ROUND, rounds away their low bits.
// A type is its size in bytes plus one of these kinds. No float is cast to an integer.

enum Kind { UNSIGNED = 0, SIGNED = 16, FLOAT = 32, BFLOAT = 48 };

template <int BYTES> struct WordOf { typedef typename UnitOf<BYTES>::type type; };
template <> struct WordOf<8> { typedef u64 type; };

template <int TYPE> struct Number {
    static const int BITS = 8 * (TYPE & 15), KIND = TYPE & 48;
    static const int MANTISSA = KIND == BFLOAT ? 7 : BITS == 16 ? 10 : BITS == 32 ? 23 : 52;
    static const u64 SIGN = 1ull << (BITS - 1), INFINITE = (SIGN - 1) >> MANTISSA << MANTISSA;
    typedef typename WordOf<TYPE & 15>::type Word;

    static __device__ i64 integer(u64 word) {
        return KIND == UNSIGNED ? word : (i64)(word << (64 - BITS)) >> (64 - BITS);
    }

    static __device__ double value(u64 word) {
        if (KIND < FLOAT) return integer(word);
        if (BITS == 64) return __longlong_as_double(word);
        float single = __uint_as_float(KIND == BFLOAT ? word << 16 : word);
        if (TYPE == FLOAT + 2) asm("cvt.f32.f16 %0, %1;" : "=f"(single) : "h"((u16)word));
        double wide;  // in PTX, since CuPy has the compiler flush subnormal floats to zero
        asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(single));
        return wide;
    }

    static __device__ u64 nearest(double value) {
        if (BITS == 64) return __double_as_longlong(value);
        u32 single;
        asm("cvt.rn.f32.f64 %0, %1;" : "=r"(single) : "d"(value));
        if (BITS == 32) return single;
        if (KIND == BFLOAT) return (single + 0x7FFF + (single >> 16 & 1)) >> 16;
        u16 half;
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(value));
        return half;
    }
};

typedef Number<FROM> From;
typedef Number<TO> To;

// The values that rounding must neither change nor make.
struct Kept {
    double least, most;  // all outside these
    double listed[4];

    __device__ bool has(u64 word) const {
        const double x = From::value(word);
        return (word & From::INFINITE) == From::INFINITE || x < least || x > most ||
               x == listed[0] || x == listed[1] || x == listed[2] || x == listed[3];
    }
};

__device__ __forceinline__ u64 converted(u64 word, int dropped, const Kept& kept) {
    if (ROUND) {
        const u64 half = (1ull << (dropped - 1)) - 1 + (word >> dropped & 1);
        const u64 rounded = (From::Word)((word + half) >> dropped << dropped);
        return kept.has(word) || kept.has(rounded) ? word : rounded;
    }
    if (To::KIND < FLOAT) return From::integer(word);
    if (From::KIND < FLOAT || (word & (From::SIGN - 1)) <= From::INFINITE)
        return To::nearest(From::value(word));
    // The GPU's own casts would drop a NaN's sign and payload. ml_dtypes drops only the payload.
    const bool plain = To::KIND == BFLOAT || (From::KIND == BFLOAT && To::BITS == 16);
    const u64 payload = plain ? 0 : word << (64 - From::MANTISSA) >> (64 - To::MANTISSA);
    return (word & From::SIGN ? To::SIGN : 0) | To::INFINITE | 1ull << (To::MANTISSA - 1) | payload;
}

extern "C" __global__ void convert(const From::Word* src, To::Word* dst, i64 count, int dropped,
                                   Kept kept) {
    const i64 step = (i64)gridDim.x * blockDim.x;
    for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step)
        dst[i] = converted(src[i], dropped, kept);
}
