// Each thread takes the mean of one window, or with MODE its most frequent value. Items have UNIT
// bytes, and are of one KIND. The tests also compile this for the host.

enum Kind { UNSIGNED, SIGNED, FLOAT, BFLOAT };

template <int N> struct WordOf { typedef typename UnitOf<N>::type type; };
template <> struct WordOf<8> { typedef u64 type; };
typedef WordOf<UNIT>::type Word;

const int MAX_AXES = 40, MANTISSA = KIND == BFLOAT ? 7 : UNIT == 2 ? 10 : UNIT == 4 ? 23 : 52;
const u64 SIGN = 1ull << (8 * UNIT - 1), INFINITE = (SIGN - 1) >> MANTISSA << MANTISSA;

// The axes of the row-major source, innermost first.
struct Plan {
    i64 rank, length[MAX_AXES], factor[MAX_AXES];
};

#ifdef __CUDA_ARCH__
// In PTX, since CuPy has the compiler flush subnormal floats to zero.
__device__ float plus(float a, float b) {
    asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
__device__ float over(float a, float b) {
    asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
__device__ float from_half(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}
__device__ u16 to_half(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}
#endif

// The window of one result. `at(n)` is its item n in row-major order.
struct Window {
    const Word* first;
    u32 count = 1, wide = 0, extent[MAX_AXES];
    i64 stride[MAX_AXES];

    __device__ Window(const Word* src, const Plan& plan, i64 number) : first(src) {
        i64 step = 1;
        for (int axis = 0; axis < plan.rank; axis++) {
            const i64 length = plan.length[axis], factor = plan.factor[axis];
            const i64 results = (length + factor - 1) / factor, start = number % results * factor;
            number /= results;
            first += start * step;
            extent[wide] = length - start < factor ? length - start : factor;
            stride[wide] = step;
            count *= extent[wide];
            wide += extent[wide] > 1;
            step *= length;
        }
    }

    __device__ u64 at(u32 n) const {
        i64 offset = 0;
        for (u32 k = 0; k < wide; n /= extent[k], k++) offset += n % extent[k] * stride[k];
        return first[offset];
    }
};

// Rounds half to even. Flipping the sign bit adds an even number, which leaves ties as they are.
__device__ u64 integer_mean(const Window& window) {
    const u64 flip = KIND == SIGNED ? SIGN : 0, count = window.count;
    u64 high = 0, low = 0;
    for (u32 n = 0; n < count; n++) {
        const u64 value = window.at(n) ^ flip;
        high += value >> 32;
        low += value & 0xFFFFFFFF;
    }
    low += high % count << 32;
    const u64 mean = (high / count << 32) + low / count;
    return (mean + (2 * (low % count) + (mean & 1) > count)) ^ flip;
}

__device__ float single(u64 word) {
    if (KIND == FLOAT && UNIT == 2) return from_half(word);
    return __uint_as_float(KIND == BFLOAT ? word << 16 : word);
}

__device__ u64 float_mean(const Window& window) {
    if (UNIT == 8) {
        double total = __longlong_as_double(window.at(0));
        for (u32 n = 1; n < window.count; n++) total += __longlong_as_double(window.at(n));
        return __double_as_longlong(total / window.count);
    }
    float total = single(window.at(0));
    for (u32 n = 1; n < window.count; n++) total = plus(total, single(window.at(n)));
    total = over(total, window.count);
    const u32 bits = __float_as_uint(total);
    if (KIND == FLOAT) return UNIT == 2 ? to_half(total) : bits;
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;  // rounding would carry out of a NaN
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

__device__ bool is_nan(u64 word) { return KIND >= FLOAT && (word & (SIGN - 1)) > INFINITE; }

// A number that sorts as the item does. NaN is the largest, and the two zeros are equal.
__device__ u64 rank_of(u64 word) {
    if (KIND < FLOAT) return KIND == SIGNED ? word ^ SIGN : word;
    return is_nan(word) ? ~0ull : word & SIGN ? SIGN - (word ^ SIGN) : SIGN + word;
}

__device__ u64 mode(const Window& window) {
    u64 best = 0;
    u32 most = 0;
    for (u32 n = 0; n < window.count; n++) {
        const u64 word = window.at(n), rank = rank_of(word);
        u32 count = 1;
        for (u32 later = n + 1; later < window.count && !is_nan(word); later++)
            count += rank_of(window.at(later)) == rank;
        if (count > most || (count == most && rank < rank_of(best))) best = word, most = count;
    }
    return best;
}

extern "C" __global__ void downsample(const Word* src, Word* dst, i64 count, Plan plan) {
    const i64 step = (i64)gridDim.x * blockDim.x;
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
        const Window window(src, plan, i);
        dst[i] = MODE ? mode(window) : KIND < FLOAT ? integer_mean(window) : float_mean(window);
    }
}
