// Long runs that are contiguous in the destination, at any alignment. A thread writes aligned
// 16-byte slots. The source is contiguous too or, with FILL, one item of that many bytes.

const int SLOTS_PER_THREAD = 2;

struct Plan {
    u32 slots, rank;
    Divisor slots_per_run;
    u32 run_bytes;
    Axis axes[31];
};

// A slot's bytes, which lie at `from`. The run covers `begin` to `end`, counted from there.
__device__ __forceinline__ uint4 load_slot(u64 from, int begin, int end) {
#if FILL == 8
    const uint2 item = global<uint2>(from);
    return make_uint4(item.x, item.y, item.x, item.y);
#elif FILL
    const u32 repeat = FILL == 1 ? 0x01010101 : FILL == 2 ? 0x00010001 : 1;
    const u32 word = global<UnitOf<FILL>::type>(from) * repeat;
    return make_uint4(word, word, word, word);
#else
    const int shift = from & 15;
    uint4 low = {}, high = {};
    if (shift + begin < 16) low = load_start(from - shift, shift + end);
    if (shift && shift + end > 16) high = load_start(from - shift + 16, shift + end - 16);
    return realign(low, high, shift);
#endif
}

__device__ __forceinline__ void store_slot(u64 to, uint4 value, int begin, int end) {
    if (begin == 0 && end >= 16) {
        store(to, value);
        return;
    }
#ifdef FROM
    From::Word items[16 / sizeof(From::Word)];
    memcpy(items, &value, 16);
#pragma unroll
    for (int at = 0; at < 16; at += sizeof(From::Word))
        if (begin <= at && at < end) store(to + at, items[at / sizeof(From::Word)]);
#else
    const u32 words[4] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (int at = 0; at < 16; at += 4) {
        if (begin <= at && at + 4 <= end) {
            global<u32>(to + at) = words[at / 4];
        } else if (begin < at + 4 && at < end) {
#pragma unroll
            for (int b = 0; b < 4; b++)
                if (begin <= at + b && at + b < end)
                    global<u8>(to + at + b) = words[at / 4] >> 8 * b;
        }
    }
#endif
}

extern "C" __global__ void runs(i64 src, i64 dst, const i64* src_list, const i64* dst_list,
                                const Plan plan) {
    const u32 first = blockIdx.x * blockDim.x * SLOTS_PER_THREAD + threadIdx.x;
    u32 rest[SLOTS_PER_THREAD], slot[SLOTS_PER_THREAD];
    i64 from[SLOTS_PER_THREAD] = {}, to[SLOTS_PER_THREAD] = {};
#pragma unroll
    for (int i = 0; i < SLOTS_PER_THREAD; i++) {
        rest[i] = first + i * blockDim.x;
        slot[i] = plan.slots_per_run.split(rest[i]);
    }
    walk_axes(plan.axes, 0, plan.rank, rest, from, to);
    uint4 held[SLOTS_PER_THREAD];
    int begin[SLOTS_PER_THREAD], end[SLOTS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < SLOTS_PER_THREAD; i++) {
        const u64 run = locate(dst, dst_list, to[i]);
        const int position = slot[i] * 16 - (run & 15);
        to[i] = run + position;
        begin[i] = max(0, -position);
        end[i] = first + i * blockDim.x < plan.slots ? (int)plan.run_bytes - position : 0;
        if (begin[i] >= end[i]) continue;
        const u64 start = locate(src, src_list, from[i]) + (FILL ? 0 : position);
        held[i] = load_slot(start, begin[i], end[i]);
    }
#pragma unroll
    for (int i = 0; i < SLOTS_PER_THREAD; i++)
        if (begin[i] < end[i]) store_slot(to[i], held[i], begin[i], end[i]);
}
