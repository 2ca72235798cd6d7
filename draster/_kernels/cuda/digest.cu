// Adds to two sums a hash of each 16 bytes and their position, so threads may run in any order.
// Resume journals hold the result: it must stay the same in every release.

__device__ __forceinline__ u64 mixed(u64 x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return x ^ x >> 31;
}

// `data` is aligned to 16 bytes. `first` is the position of its first 16.
extern "C" __global__ void digest(u64 data, i64 length, u64 first, u64* sums) {
    u64 left = 0, right = 0;
    const i64 step = 16ll * gridDim.x * blockDim.x;
    for (i64 at = 16ll * (blockIdx.x * blockDim.x + threadIdx.x); at < length; at += step) {
        u64 low = 0, high = 0;
        if (at + 16 <= length) {
            const ulonglong2 pair = global<ulonglong2>(data + at);
            low = pair.x, high = pair.y;
        } else {
            for (int i = 0; at + i < length; i++)
                (i < 8 ? low : high) |= (u64)global<u8>(data + at + i) << 8 * (i & 7);
        }
        const u64 key = mixed(first + at / 16 + 1);
        low = mixed(low ^ key), high = mixed(high + low + key);
        left += high, right += mixed(low + high);
    }
    for (int lanes = 16; lanes; lanes /= 2)
        left += __shfl_down_sync(~0u, left, lanes), right += __shfl_down_sync(~0u, right, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(sums, left), atomicAdd(sums + 1, right);
}
