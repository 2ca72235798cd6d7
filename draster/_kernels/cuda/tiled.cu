// A transposition through shared memory, one tile a block.
//
// A tile is a box over any number of axes. Seen from the source it is a list of runs, which are
// loaded as aligned 16-byte vectors and keep their alignment in shared memory. Seen from the
// destination it is a matrix whose rows are contiguous. The item in row r and column c is then at
// row_places[r] + column_places[c] in shared memory, whatever the permutation.
//
// Every tile is whole: the last along an axis moves back to overlap its neighbour.
//
// UNIT     bytes in an item
// WIDTH    bytes a thread collects from one row at a time
// ROWS     rows it collects together, whose items lie side by side in 4 bytes of shared memory
// ENDS     how rows end: ALIGNED to WIDTH; RAGGED, so that some items are stored singly; or ragged
//          but OVERLAPPED by the next tile, so that only whole 32-byte sectors need be stored
// STAGED   rows are collected in registers, put in the runs' place, and aligned on their way out

#define ALIGNED 0
#define RAGGED 1
#define OVERLAPPED 2

typedef UnitOf<UNIT>::type Unit;
typedef UnitOf<WIDTH>::type Vector;

const int ITEMS = WIDTH / UNIT;
const int STAGED_STEPS = 4 / ROWS;  // a thread holds 4 vectors, as in tiled.py
const u32 CUT_BYTES = ENDS == OVERLAPPED ? 32 : WIDTH;

// An axis of the tile. `stride` is in global memory and `pitch` in shared memory.
struct TileAxis {
    Divisor size;
    int pitch;
    i64 stride;
};

// An axis of the grid of tiles. Tile i starts at index min(i * step, last).
struct GridAxis {
    Divisor size;
    u32 step, last, unused;
    i64 src, dst;
};

struct Plan {
    u32 grid_rank, runs_end, rows_end, columns_end;  // `axes` holds those of runs, rows, columns
    u32 runs, rows, columns;
    u32 run_bytes;
    int run_start;                  // from a run's first item to its lowest byte
    u32 row_origin, column_origin;  // keep both kinds of place from going negative
    u32 swizzle_shift, swizzle_mask;
    u32 tables_place, staging_pitch;
    u32 steps, side_rows;  // so many rows lie side by side, in `side_groups` groups of ROWS
    Divisor slots_per_run, slots_per_row, near_groups, side_groups;
    u32 row_axis;  // of the grid, along which rows are OVERLAPPED: the first or the second
    i64 inner_end;  // a tile that starts after this offset may reach the end of an array
    GridAxis grid[30];
    TileAxis axes[32];
};

struct Tables {
    u16* column_places;
    u64 *run_addresses, *row_addresses;
    u16 *run_places, *row_places;
};

extern __shared__ __align__(128) uint4 shared_vectors[];

template <class T> __device__ __forceinline__ T& shared(u32 place) {
    return *(T*)((u8*)shared_vectors + place);
}

// Permutes the vectors of each 128 bytes, to spread a column over the banks. Takes one place, or
// two in the halves of a word.
__device__ __forceinline__ u32 swizzle(const Plan& plan, u32 place) {
    return STAGED ? place : place ^ (place >> plan.swizzle_shift & plan.swizzle_mask);
}

// Adds to `offset` and `place` for the element `number` of the axes from `begin` to `end`.
__device__ __forceinline__ void walk(const Plan& plan, u32 begin, u32 end, u32 number, i64& offset,
                                     u32& place) {
#pragma unroll 1
    for (u32 k = begin; k < end; k++) {
        const u32 index = plan.axes[k].size.split(number);
        offset += index * plan.axes[k].stride;
        place += index * plan.axes[k].pitch;
    }
}

// Starts to load the runs. It reads no further than their ends. An asynchronous load of part of a
// vector counts as a whole one in compute-sanitizer, so none is used AT_END of an array.
template <bool AT_END>
__device__ __forceinline__ void start_loads(const Plan& plan, const Tables& tables) {
#pragma unroll 2
    for (u32 i = threadIdx.x; i < plan.runs * plan.slots_per_run.value; i += blockDim.x) {
        u32 run = i;
        const u32 at = plan.slots_per_run.split(run) * 16, start = tables.run_places[run];
        const int bytes = min((int)((start & 15) + plan.run_bytes - at), 16);
        if (bytes <= 0) continue;
        const u32 place = swizzle(plan, (start & ~15) + at);
        const u64 address = tables.run_addresses[run] + at;
#if __CUDA_ARCH__ >= 800
        if (!AT_END || bytes == 16) {
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                         :
                         : "r"((u32)__cvta_generic_to_shared(shared_vectors) + place), "l"(address),
                           "r"(bytes)
                         : "memory");
            continue;
        }
#endif
        shared<uint4>(place) = load_start(address, bytes);
    }
}

__device__ __forceinline__ void finish_loads() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

// The 4 bytes at `place`, which is aligned unless rows are staged.
__device__ __forceinline__ u32 word_at(u32 place) {
    if (!STAGED) return shared<u32>(place);
    const u32* words = &shared<u32>(place & ~3);
    u32 word;
    asm("prmt.b32.f4e %0, %1, %2, %3;" : "=r"(word) : "r"(words[0]), "r"(words[1]), "r"(place));
    return word;
}

// Fills a vector for each of ROWS rows from `row` on, with the items from `column` on.
__device__ __forceinline__ void collect(const Plan& plan, const Tables& tables, u32 row, u32 column,
                                        Vector* vectors) {
    const u32 base = tables.row_places[row];
    u32 places[ITEMS];
#if (ENDS == ALIGNED || STAGED) && WIDTH > UNIT
    const int AT_ONCE = ITEMS < 8 ? ITEMS : 8;
    typedef UnitOf<2 * AT_ONCE>::type Packed;
    Packed packed[ITEMS / AT_ONCE];
#pragma unroll
    for (int i = 0; i < ITEMS / AT_ONCE; i++)
        packed[i] = ((Packed*)(tables.column_places + column))[i];
#pragma unroll
    for (int i = 0; i < ITEMS / 2; i++) {
        const u32 pair = swizzle(plan, ((u32*)packed)[i] + base * 0x10001);
        places[2 * i] = pair & 0xffff;
        places[2 * i + 1] = pair >> 16;
    }
#else
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        places[i] = swizzle(plan, base + tables.column_places[column + i]);
#endif

#pragma unroll
    for (int w = 0; w < (UNIT < 4 ? WIDTH / 4 : ITEMS); w++) {
#if UNIT >= 4
        ((Unit*)vectors)[w] = shared<Unit>(places[w]);
#elif UNIT == 2 && ROWS == 1
        const u32* at = places + 2 * w;
        ((u32*)vectors)[w] = __byte_perm(shared<u16>(at[0]), shared<u16>(at[1]), 0x5410);
#elif UNIT == 2
        const u32 a = word_at(places[2 * w]), b = word_at(places[2 * w + 1]);
        ((u32*)&vectors[0])[w] = __byte_perm(a, b, 0x5410);
        ((u32*)&vectors[1])[w] = __byte_perm(a, b, 0x7632);
#elif ROWS == 1
        const u32* at = places + 4 * w;
        const u32 ab = __byte_perm(shared<u8>(at[0]), shared<u8>(at[1]), 0x40);
        const u32 cd = __byte_perm(shared<u8>(at[2]), shared<u8>(at[3]), 0x40);
        ((u32*)vectors)[w] = __byte_perm(ab, cd, 0x5410);
#else
        const u32* at = places + 4 * w;
        const u32 a = word_at(at[0]), b = word_at(at[1]), c = word_at(at[2]), d = word_at(at[3]);
        const u32 ab01 = __byte_perm(a, b, 0x5140), ab23 = __byte_perm(a, b, 0x7362);
        const u32 cd01 = __byte_perm(c, d, 0x5140), cd23 = __byte_perm(c, d, 0x7362);
        ((u32*)&vectors[0])[w] = __byte_perm(ab01, cd01, 0x5410);
        ((u32*)&vectors[1])[w] = __byte_perm(ab01, cd01, 0x7632);
        ((u32*)&vectors[2])[w] = __byte_perm(ab23, cd23, 0x5410);
        ((u32*)&vectors[3])[w] = __byte_perm(ab23, cd23, 0x7632);
#endif
    }
}

// The bytes of a row from `begin` to `end` are stored as vectors.
struct Body {
    u32 begin, end;

    __device__ __forceinline__ Body(const Plan& plan, u64 address) {
        const u32 row_bytes = plan.columns * UNIT;
        begin = ENDS == ALIGNED ? 0 : min(-(u32)address % CUT_BYTES, row_bytes);
        end = ENDS == ALIGNED ? row_bytes : row_bytes - (row_bytes - begin) % CUT_BYTES;
    }
};

// A group of rows takes an odd number of vectors, so that its neighbours fall in other banks.
__device__ __forceinline__ u32 staged_place(const Plan& plan, u32 row, u32 at) {
    return row * plan.staging_pitch + (ROWS > 1 ? row / ROWS * 16 : 0) + at;
}

// A warp goes across the rows that are near each other in the source, and then along them.
__device__ __forceinline__ void stage_rows(const Plan& plan, const Tables& tables) {
    Vector vectors[STAGED_STEPS][ROWS];
    u32 row[STAGED_STEPS], slot[STAGED_STEPS], count[STAGED_STEPS] = {};
#pragma unroll
    for (int s = 0; s < STAGED_STEPS; s++) {
        u32 rest = threadIdx.x + s * blockDim.x;
        if (rest >= plan.steps) break;
        const u32 near = plan.near_groups.split(rest);
        slot[s] = plan.slots_per_row.split(rest);
        u32 group = rest * plan.near_groups.value + near;
        const u32 beside = ROWS > 1 ? plan.side_groups.split(group) * ROWS : 0;
        row[s] = ROWS > 1 ? group * plan.side_rows + beside : group;
        count[s] = ROWS > 1 ? plan.side_rows - beside : 1;
        collect(plan, tables, row[s], slot[s] * ITEMS, vectors[s]);
    }
    __syncthreads();
#pragma unroll
    for (int s = 0; s < STAGED_STEPS; s++)
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            if (r < count[s])
                shared<Vector>(staged_place(plan, row[s] + r, slot[s] * WIDTH)) = vectors[s][r];
    __syncthreads();
}

__device__ __forceinline__ void store_bodies(const Plan& plan, const Tables& tables) {
    const int TOGETHER = STAGED ? 1 : ROWS;
    const u32 steps = plan.rows / TOGETHER * plan.slots_per_row.value;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < steps; i += blockDim.x) {
        u32 row = i;
        const u32 slot = plan.slots_per_row.split(row);
        row *= TOGETHER;
        const Body body(plan, tables.row_addresses[row]);
        const u32 at = body.begin + slot * WIDTH;
        if (ENDS != ALIGNED && at >= body.end) continue;
#if STAGED
        const uint4* from = &shared<uint4>(staged_place(plan, row, at & ~15));
        const uint4 vectors[1] = {realign(from[0], from[1], at & 15)};
#else
        Vector vectors[ROWS];
        collect(plan, tables, row, at / UNIT, vectors);
#endif
#pragma unroll
        for (int r = 0; r < TOGETHER; r++) store(tables.row_addresses[row + r] + at, vectors[r]);
    }
}

__device__ __forceinline__ void store_item(const Plan& plan, const Tables& tables, u32 row,
                                           u32 at) {
    const u32 place =
        STAGED ? staged_place(plan, row, at)
               : swizzle(plan, tables.row_places[row] + tables.column_places[at / UNIT]);
    store(tables.row_addresses[row] + at, shared<Unit>(place));
}

__device__ __forceinline__ void store_ends(const Plan& plan, const Tables& tables, bool heads,
                                           bool tails) {
#pragma unroll 1
    for (u32 i = threadIdx.x * UNIT; i < plan.rows * CUT_BYTES; i += blockDim.x * UNIT) {
        const u32 row = i / CUT_BYTES, at = i % CUT_BYTES;
        const Body body(plan, tables.row_addresses[row]);
        if (heads && at < body.begin) store_item(plan, tables, row, at);
        if (tails && body.end + at < plan.columns * UNIT)
            store_item(plan, tables, row, body.end + at);
    }
}

extern "C" __global__ void tiled(i64 src, i64 dst, const i64* src_list, const i64* dst_list,
                                 const Plan plan) {
    const u32 padded_columns = (plan.columns + 15) & ~15;
    Tables tables;
    tables.column_places = &shared<u16>(plan.tables_place);
    tables.run_addresses = (u64*)(tables.column_places + padded_columns);
    tables.row_addresses = tables.run_addresses + plan.runs;
    tables.run_places = (u16*)(tables.row_addresses + plan.rows);
    tables.row_places = tables.run_places + plan.runs;

    i64 tile_src = plan.run_start, tile_dst = 0;
    u32 tile = blockIdx.x;
#pragma unroll 1
    for (u32 k = 0; k < plan.grid_rank; k++) {
        const u32 index = min(plan.grid[k].size.split(tile) * plan.grid[k].step, plan.grid[k].last);
        tile_src += index * plan.grid[k].src;
        tile_dst += index * plan.grid[k].dst;
    }
    const u32 misalignment = locate(src, src_list, tile_src) & 15;

#pragma unroll 1
    for (u32 run = threadIdx.x; run < plan.runs; run += blockDim.x) {
        i64 offset = tile_src;
        u32 place = misalignment;
        walk(plan, 0, plan.runs_end, run, offset, place);
        tables.run_addresses[run] = locate(src, src_list, offset) & ~15ull;
        tables.run_places[run] = place;
    }
    __syncthreads();
    if (tile_src > plan.inner_end) start_loads<true>(plan, tables);
    else start_loads<false>(plan, tables);

    // The other tables are made while the loads are under way, by threads from either end.
#pragma unroll 1
    for (u32 row = threadIdx.x; row < plan.rows; row += blockDim.x) {
        i64 offset = tile_dst;
        u32 place = misalignment + plan.row_origin;
        walk(plan, plan.runs_end, plan.rows_end, row, offset, place);
        tables.row_addresses[row] = locate(dst, dst_list, offset);
        tables.row_places[row] = place;
    }
#pragma unroll 1
    for (u32 column = blockDim.x - 1 - threadIdx.x; column < padded_columns; column += blockDim.x) {
        i64 unused = 0;
        u32 place = plan.column_origin;
        walk(plan, plan.rows_end, plan.columns_end, column, unused, place);
        tables.column_places[column] = place;
    }
    finish_loads();

    if (STAGED) stage_rows(plan, tables);
    if (ENDS == RAGGED) store_ends(plan, tables, true, true);
    store_bodies(plan, tables);
    if (ENDS == OVERLAPPED) {
        // Rows are ragged only at the two ends of the axis that they run along.
        u32 rest = blockIdx.x;
        if (plan.row_axis) plan.grid[0].size.split(rest);
        const Divisor tiles = plan.grid[plan.row_axis].size;
        const u32 index = tiles.split(rest);
        const bool first = index == 0, last = index == tiles.value - 1;
        if (first || last) store_ends(plan, tables, first, last);
    }
}
