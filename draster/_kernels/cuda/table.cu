// Many small regions, each of its own shape, in one launch. A block works on part of one region.
//
// With ORDERED, regions come in waves, and a wave waits for those before it. Blocks draw their
// numbers as they start, so a block only ever waits for blocks that are already running.

const int UNITS_PER_THREAD = 4;

// The columns of a row, which go on with the size and both strides of each axis, innermost first.
enum { FIRST_BLOCK, WAVE_FIRST_BLOCK, UNIT_BYTES, UNITS, ORIGIN, SRC, DST, AXES };

struct Progress {
    u32 started, finished;
};

// A row's destination counts from the first of these, and its source from the one at its ORIGIN.
struct Bases {
    i64 at[32];
};

template <int BYTES>
__device__ void copy_part(const i64* row, int rank, u32 first, i64 src, i64 dst) {
    typedef typename UnitOf<BYTES>::type Unit;
    const u32 units = row[UNITS];
    u32 rest[UNITS_PER_THREAD];
    i64 from[UNITS_PER_THREAD], to[UNITS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) {
        rest[i] = first + i * blockDim.x;
        from[i] = src;
        to[i] = dst;
    }
#pragma unroll 1
    for (const i64* axis = row + AXES; axis < row + AXES + 3 * rank; axis += 3) {
        const u32 size = axis[0];
        if (size == 1) continue;
#pragma unroll
        for (int i = 0; i < UNITS_PER_THREAD; i++) {
            const u32 index = rest[i] % size;
            rest[i] /= size;
            from[i] += index * axis[1];
            to[i] += index * axis[2];
        }
    }
    Unit held[UNITS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++)
        if (first + i * blockDim.x < units) held[i] = global<Unit>(from[i]);
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++)
        if (first + i * blockDim.x < units) global<Unit>(to[i]) = held[i];
}

// `words` starts with a zeroed Progress, and the rows follow.
extern "C" __global__ void table(i64* words, i64 rows, i64 rank, const Bases bases) {
    const i64 width = AXES + 3 * rank;
#if ORDERED
    Progress* progress = (Progress*)words;
    __shared__ u32 block;
    if (threadIdx.x == 0) block = atomicAdd(&progress->started, 1);
    __syncthreads();
#else
    const u32 block = blockIdx.x;
#endif
    u32 low = 0, high = rows;
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if (words[1 + middle * width + FIRST_BLOCK] <= block) low = middle;
        else high = middle;
    }
    const i64* row = words + 1 + low * width;
#if ORDERED
    if (threadIdx.x == 0) {
        while (*(volatile u32*)&progress->finished < row[WAVE_FIRST_BLOCK]) __nanosleep(100);
        __threadfence();
    }
    __syncthreads();
#endif
    const u32 first = (block - row[FIRST_BLOCK]) * blockDim.x * UNITS_PER_THREAD + threadIdx.x;
    const i64 src = row[SRC] + bases.at[row[ORIGIN]], dst = row[DST] + bases.at[0];
    switch (row[UNIT_BYTES]) {
        case 1: copy_part<1>(row, rank, first, src, dst); break;
        case 2: copy_part<2>(row, rank, first, src, dst); break;
        case 4: copy_part<4>(row, rank, first, src, dst); break;
        case 8: copy_part<8>(row, rank, first, src, dst); break;
        default: copy_part<16>(row, rank, first, src, dst);
    }
#if ORDERED
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(&progress->finished, 1);
    }
#endif
}
