// Contiguous arrays side by side, one UNIT of bytes at a time, in the order of the destination.
//
// Each row of the destination is a row of every array in turn. `words` holds the arrays' addresses,
// and then the count + 1 edges between them in a row, in units.

typedef UnitOf<UNIT>::type Unit;

const int UNITS_PER_THREAD = 4;

struct Plan {
    u32 units, count;
    Divisor row;
};

extern "C" __global__ void joined(const i64* words, Unit* dst, const Plan plan) {
    const u32 first = blockIdx.x * blockDim.x * UNITS_PER_THREAD + threadIdx.x;
    const i64* edges = words + plan.count;
    u32 row[UNITS_PER_THREAD], column[UNITS_PER_THREAD], array[UNITS_PER_THREAD] = {};
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) {
        row[i] = first + i * blockDim.x;
        column[i] = plan.row.split(row[i]);
    }
    // The last array that starts at or before the column, which is never an empty one.
    for (u32 span = plan.count; span > 1; span -= span / 2) {
#pragma unroll
        for (int i = 0; i < UNITS_PER_THREAD; i++)
            if ((u32)edges[array[i] + span / 2] <= column[i]) array[i] += span / 2;
    }
    Unit held[UNITS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) {
        const u32 start = edges[array[i]], length = edges[array[i] + 1] - start;
        const u32 unit = row[i] * length + column[i] - start;
        if (first + i * blockDim.x < plan.units)
            held[i] = global<Unit>(words[array[i]] + (i64)unit * UNIT);
    }
#pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++)
        if (first + i * blockDim.x < plan.units) dst[first + i * blockDim.x] = held[i];
}
