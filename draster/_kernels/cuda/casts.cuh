// Casts items of type FROM to type TO as NumPy does.
// A type is its size in bytes plus one of these kinds. No float is cast to an integer.

enum Kind { UNSIGNED = 0, SIGNED = 16, FLOAT = 32, BFLOAT = 48, E4M3FN = 64, E5M2 = 80 };

template <int BYTES> struct WordOf { typedef typename UnitOf<BYTES>::type type; };
template <> struct WordOf<8> { typedef u64 type; };

template <int TYPE> struct Number {
    static const int BITS = 8 * (TYPE & 15), KIND = TYPE & ~15;
    static const int MANTISSA =
        KIND == E4M3FN ? 3 : KIND == E5M2 ? 2 : KIND == BFLOAT ? 7 : BITS == 16 ? 10 : BITS == 32 ? 23 : 52;
    static const u64 SIGN = 1ull << (BITS - 1), INFINITE = (SIGN - 1) >> MANTISSA << MANTISSA;
    static const u64 LAST = KIND == E4M3FN ? 0x7E : INFINITE;  // all above it are NaN
    static const int BIAS = KIND == E4M3FN ? 7 : 15;           // of a float8's exponent
    typedef typename WordOf<TYPE & 15>::type Word;

    static __device__ i64 integer(u64 word) {
        return KIND == UNSIGNED ? word : (i64)(word << (64 - BITS)) >> (64 - BITS);
    }

    static __device__ double from_float8(u64 word) {
        const i64 size = word & 0x7F, exponent = size >> MANTISSA ? size >> MANTISSA : 1;
        const u64 sign = (word & 0x80) << 56;
        if (KIND == E5M2 && size == 0x7C) return __longlong_as_double(sign | 0x7FFull << 52);
        const double unit = __longlong_as_double(sign | (exponent + 1023 - BIAS - MANTISSA) << 52);
        return unit * (size - ((exponent - 1) << MANTISSA));
    }

    // Ties go to even. What is too large becomes infinite, or NaN if the type has no infinity.
    static __device__ u64 to_float8(u64 bits) {
        const i64 exponent = (i64)(bits >> 52 & 0x7FF) - 1023 + BIAS;
        const i64 lost = 52 - MANTISSA + (exponent < 1 ? 1 - exponent : 0);
        const int shift = lost < 63 ? lost : 63;
        const u64 digits = bits << 12 >> 12 | 1ull << 52, most = KIND == E4M3FN ? 0x7F : 0x7C;
        const u64 rounded = (digits + (1ull << shift >> 1) - 1 + (digits >> shift & 1)) >> shift;
        const u64 size = rounded + ((exponent < 1 ? 0 : exponent - 1) << MANTISSA);
        return bits >> 63 << 7 | (size < most ? size : most);
    }

    static __device__ double value(u64 word) {
        if (KIND < FLOAT) return integer(word);
        if (KIND > BFLOAT) return from_float8(word);
        if (BITS == 64) return __longlong_as_double(word);
        float single = __uint_as_float(KIND == BFLOAT ? word << 16 : word);
        if (TYPE == FLOAT + 2) asm("cvt.f32.f16 %0, %1;" : "=f"(single) : "h"((u16)word));
        double wide;  // in PTX, since CuPy has the compiler flush subnormal floats to zero
        asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(single));
        return wide;
    }

    static __device__ u64 nearest(double value) {
        if (BITS == 64) return __double_as_longlong(value);
        if (KIND > BFLOAT) return to_float8(__double_as_longlong(value));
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

__device__ __forceinline__ u64 cast(u64 word) {
    if (To::KIND < FLOAT) return From::integer(word);
    if (From::KIND < FLOAT || (word & (From::SIGN - 1)) <= From::LAST)
        return To::nearest(From::value(word));
    // The GPU's own casts would drop a NaN's sign and payload. ml_dtypes drops only the payload.
    const bool plain =
        To::KIND >= BFLOAT || From::KIND > BFLOAT || (From::KIND == BFLOAT && To::BITS == 16);
    const u64 payload = plain ? (To::KIND == E4M3FN ? 7 : 0)
                              : word << (64 - From::MANTISSA) >> (64 - To::MANTISSA);
    return (word & From::SIGN ? To::SIGN : 0) | To::INFINITE | 1ull << (To::MANTISSA - 1) | payload;
}

// Casts the items of `value`, and stores them. A copying kernel thus casts too: it is planned as if
// the destination had items of the source's size, at addresses that are scaled to match.
template <class T> __device__ __forceinline__ void store(u64 address, const T& value) {
    const int OLD = FROM & 15, NEW = TO & 15, COUNT = sizeof(T) / OLD;
    const int BYTES = COUNT * NEW < 16 ? COUNT * NEW : 16;
    typedef typename UnitOf<BYTES>::type Part;
    From::Word old[COUNT];
    To::Word items[COUNT];
    Part parts[COUNT * NEW / BYTES];
    memcpy(old, &value, sizeof old);
#pragma unroll
    for (int i = 0; i < COUNT; i++) items[i] = cast(old[i]);
    memcpy(parts, items, sizeof parts);
#pragma unroll
    for (int i = 0; i < COUNT * NEW / BYTES; i++)
        global<Part>(address / OLD * NEW + i * BYTES) = parts[i];
}
