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
    // A float8's exponent has this bias, and its mantissa this many bits.
    static const int BIAS = KIND == E4M3FN ? 7 : 15, FRACTION = KIND == E4M3FN ? 3 : 2;
    typedef typename WordOf<TYPE & 15>::type Word;

    static __device__ i64 integer(u64 word) {
        return KIND == UNSIGNED ? word : (i64)(word << (64 - BITS)) >> (64 - BITS);
    }

    static __device__ float from_float8(u32 word) {
        const int size = word & 0x7F, exponent = size >> FRACTION ? size >> FRACTION : 1;
        const u32 sign = (word & 0x80) << 24;
        if (KIND == E5M2 && size == 0x7C) return __uint_as_float(sign | 0xFFu << 23);
        const float unit = __uint_as_float(sign | (exponent + 127 - BIAS - FRACTION) << 23);
        return unit * (size - ((exponent - 1) << FRACTION));
    }

    // Ties go to even. What is too large becomes infinite, or NaN if the type has no infinity.
    static __device__ u32 to_float8(u32 bits) {
        const int exponent = (int)(bits >> 23 & 0xFF) - 127 + BIAS;
        const int lost = 23 - FRACTION + (exponent < 1 ? 1 - exponent : 0);
        const int shift = lost < 31 ? lost : 31;
        const u32 digits = bits << 9 >> 9 | 1u << 23, most = KIND == E4M3FN ? 0x7F : 0x7C;
        const u32 rounded = (digits + (1u << shift >> 1) - 1 + (digits >> shift & 1)) >> shift;
        const u32 size = rounded + ((exponent < 1 ? 0 : exponent - 1) << FRACTION);
        return bits >> 31 << 7 | (size < most ? size : most);
    }

    // These two are for types that a float holds exactly, and spare them the slower doubles.
    static __device__ float single(u32 word) {
        if (KIND < FLOAT) {
            u32 bits;  // in PTX, or the compiler stores the floats one by one
            asm("cvt.rn.f32.s32 %0, %1;" : "=r"(bits) : "r"((int)integer(word)));
            return __uint_as_float(bits);
        }
        if (KIND > BFLOAT) return from_float8(word);
        float value = __uint_as_float(KIND == BFLOAT ? word << 16 : word);
        if (TYPE == FLOAT + 2) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)word));
        return value;
    }

    static __device__ u32 nearest_to_single(float value) {
        const u32 bits = __float_as_uint(value);
        if (BITS == 32) return bits;
        if (KIND > BFLOAT) return to_float8(bits);
        if (KIND == BFLOAT) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        u16 half;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
        return half;
    }

    static __device__ double value(u64 word) {
        if (KIND < FLOAT) return integer(word);
        if (BITS == 64) return __longlong_as_double(word);
        double wide;  // in PTX, since CuPy has the compiler flush subnormal floats to zero
        asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(single(word)));
        return wide;
    }

    // No double is cast to bfloat16 or float8.
    static __device__ u64 nearest(double value) {
        if (BITS == 64) return __double_as_longlong(value);
        u32 bits;
        asm("cvt.rn.f32.f64 %0, %1;" : "=r"(bits) : "d"(value));
        if (BITS == 32) return bits;
        u16 half;
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(value));
        return half;
    }
};

typedef Number<FROM> From;
typedef Number<TO> To;

__device__ __forceinline__ u64 cast(u64 word) {
    if (To::KIND < FLOAT) return From::integer(word);
    if (From::KIND < FLOAT || (From::Word)(word & (From::SIGN - 1)) <= (From::Word)From::LAST) {
        const bool narrow = To::BITS <= 32 && (From::BITS <= 16 || FROM == FLOAT + 4);
        return narrow ? To::nearest_to_single(From::single(word)) : To::nearest(From::value(word));
    }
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
