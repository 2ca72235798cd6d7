// Casts contiguous items, or with ROUND, rounds away their low bits.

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
    if (!ROUND) return cast(word);
    const u64 half = (1ull << (dropped - 1)) - 1 + (word >> dropped & 1);
    const u64 rounded = (From::Word)((word + half) >> dropped << dropped);
    return kept.has(word) || kept.has(rounded) ? word : rounded;
}

extern "C" __global__ void convert(const From::Word* src, To::Word* dst, i64 count, int dropped,
                                   Kept kept) {
    const i64 step = (i64)gridDim.x * blockDim.x;
    for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step)
        dst[i] = converted(src[i], dropped, kept);
}
