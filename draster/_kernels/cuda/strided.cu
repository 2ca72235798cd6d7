// Any region, one UNIT of bytes at a time, in the order of the destination.

typedef UnitOf<UNIT>::type Unit;

const int UNITS_PER_THREAD = 4;

struct Plan {
    u32 units, rank;
    Axis axes[31];
};

extern "C" __global__ void strided(i64 src, i64 dst, const i64* src_list, const i64* dst_list,
                                   const Plan plan) {
    const u32 first = blockIdx.x * blockDim.x * UNITS_PER_THREAD + threadIdx.x;
    u32 rest[UNITS_PER_THREAD];
    i64 from[UNITS_PER_THREAD] = {}, to[UNITS_PER_THREAD] = {};
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) rest[i] = first + i * blockDim.x;
    walk_axes(plan.axes, 0, plan.rank, rest, from, to);
    Unit held[UNITS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++)
        if (first + i * blockDim.x < plan.units)
            held[i] = global<Unit>(locate(src, src_list, from[i]));
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++)
        if (first + i * blockDim.x < plan.units)
            store(locate(dst, dst_list, to[i]), held[i]);
}
