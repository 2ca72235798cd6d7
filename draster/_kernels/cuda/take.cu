// A region of which one axis steps through indices, one UNIT of bytes at a time.

typedef UnitOf<UNIT>::type Unit;

const int UNITS_PER_THREAD = 4;

struct Plan {
    u32 units, rank, indexed_axis, index_bytes;
    i64 extent, stride;  // of the source's axis that the indices count along
    Axis axes[31];
};

// An index out of bounds reads nothing, and sets `failed` unless that is null.
extern "C" __global__ void take(i64 src, i64 dst, i64 indices, u32* failed, const Plan plan) {
    const u32 first = blockIdx.x * blockDim.x * UNITS_PER_THREAD + threadIdx.x;
    u32 rest[UNITS_PER_THREAD], entry[UNITS_PER_THREAD] = {};
    i64 from[UNITS_PER_THREAD] = {}, to[UNITS_PER_THREAD] = {};
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) rest[i] = first + i * blockDim.x;
    walk_axes(plan.axes, 0, plan.indexed_axis, rest, from, to);
    if (plan.indexed_axis < plan.rank) {
        const Axis axis = plan.axes[plan.indexed_axis];
#pragma unroll
        for (int i = 0; i < UNITS_PER_THREAD; i++) {
            entry[i] = axis.size.split(rest[i]);
            to[i] += entry[i] * axis.dst;
        }
    }
    walk_axes(plan.axes, plan.indexed_axis + 1, plan.rank, rest, from, to);
    i64 index[UNITS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) {
        index[i] = plan.index_bytes == 4 ? global<int>(indices + 4ll * entry[i])
                                         : global<i64>(indices + 8ll * entry[i]);
        if (index[i] < 0) index[i] += plan.extent;
    }
    Unit held[UNITS_PER_THREAD] = {};
    bool outside = false;
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) {
        if ((u64)index[i] >= (u64)plan.extent) outside = true;
        else if (first + i * blockDim.x < plan.units)
            held[i] = global<Unit>(src + from[i] + index[i] * plan.stride);
    }
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++)
        if (first + i * blockDim.x < plan.units) global<Unit>(dst + to[i]) = held[i];
    if (outside && failed) *failed = 1;
}
