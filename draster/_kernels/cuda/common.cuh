// Shared by every kernel. A kernel is compiled for the constants its file names, never for a shape.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

template <int BYTES> struct UnitOf;
template <> struct UnitOf<1> { typedef u8 type; };
template <> struct UnitOf<2> { typedef u16 type; };
template <> struct UnitOf<4> { typedef u32 type; };
template <> struct UnitOf<8> { typedef uint2 type; };
template <> struct UnitOf<16> { typedef uint4 type; };

// Divides numbers below 2^31 with one multiplication.
struct Divisor {
    u32 value, magic, shift;

    // Returns n % value and leaves n / value in n.
    __device__ __forceinline__ u32 split(u32& n) const {
        const u32 quotient = (__umulhi(n, magic) + n) >> shift;
        const u32 rest = n - quotient * value;
        n = quotient;
        return rest;
    }
};

// One loop of a region; strides count bytes.
struct Axis {
    Divisor size;
    u32 unused;
    i64 src, dst;
};

// Adds to each of N pairs of offsets, for the element `number[i]` of the axes. Uses up `number`.
template <int N>
__device__ __forceinline__ void walk_axes(const Axis* axes, u32 begin, u32 end, u32 (&number)[N],
                                          i64 (&from)[N], i64 (&to)[N]) {
#pragma unroll 1
    for (u32 k = begin; k < end; k++) {
        const Axis axis = axes[k];
#pragma unroll
        for (int i = 0; i < N; i++) {
            const u32 index = axis.size.split(number[i]);
            from[i] += index * axis.src;
            to[i] += index * axis.dst;
        }
    }
}

// An axis that steps through a list of addresses has the stride 2^LIST_SHIFT.
const int LIST_SHIFT = 42;

// The address `offset` bytes from `base`. With a list, the high bits of their sum pick an entry,
// and the low bits count from that.
__device__ __forceinline__ u64 locate(i64 base, const i64* list, i64 offset) {
    offset += base;
    if (!list) return offset;
    const i64 entry = (offset + (1ll << (LIST_SHIFT - 1))) >> LIST_SHIFT;
    return list[entry] + offset - (entry << LIST_SHIFT);
}

// Tells the compiler that an address is in global memory, which saves it a test on each access.
template <class T> __device__ __forceinline__ T& global(u64 address) {
    return *(T*)__cvta_global_to_generic(address);
}

#ifndef FROM  // else casts.cuh has this
template <class T> __device__ __forceinline__ void store(u64 address, const T& value) {
    global<T>(address) = value;
}
#endif

// The first `bytes` of the aligned vector at `address`. Reads no further: the array may end there.
__device__ __forceinline__ uint4 load_start(u64 address, int bytes) {
    if (bytes >= 16) return global<uint4>(address);
    uint2 pair = {};
    u32 word = 0, half = 0, byte = 0;
    if (bytes & 8) pair = global<uint2>(address);
    if (bytes & 4) word = global<u32>(address + (bytes & 8));
    if (bytes & 2) half = global<u16>(address + (bytes & 12));
    if (bytes & 1) byte = global<u8>(address + (bytes & 14));
    const u32 end = half | byte << 8 * (bytes & 2);
    const uint2 rest = make_uint2(bytes & 4 ? word : end, end);
    return make_uint4(bytes & 8 ? pair.x : rest.x, bytes & 8 ? pair.y : rest.y, rest.x, rest.y);
}

// Bytes `shift` to `shift + 16` of the 32 in `low` and `high`.
__device__ __forceinline__ uint4 realign(uint4 low, uint4 high, u32 shift) {
    u32 w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; i++) w[i] = shift & 8 ? w[i + 2] : w[i];
#pragma unroll
    for (int i = 0; i < 5; i++) w[i] = shift & 4 ? w[i + 1] : w[i];
    const u32 bits = shift * 8;
    return make_uint4(__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
                      __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits));
}
