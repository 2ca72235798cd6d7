// Tells whether each zstd frame follows RFC 8878 to the last bit, and holds `size` bytes.
// nvCOMP may hang or write out of bounds on one that does not. This walks every entropy-coded
// stream, and produces no output. It also turns down what nvCOMP would not check, such as a
// checksum. Every loop ends, and no read passes the frame's end by more than 8 bytes.

// Positions count from the aligned word in which the frame starts.
struct Frame {
    const u32* words;

    __device__ __forceinline__ u32 window(int bit) const {
        return __funnelshift_r(words[bit >> 5], words[(bit >> 5) + 1], bit);
    }
    __device__ __forceinline__ u32 bits(int bit, int count) const {
        return window(bit) & ((1u << count) - 1);
    }
    __device__ __forceinline__ u32 byte(int at) const { return ((const u8*)words)[at]; }

    // A stream is read backwards from its highest set bit. Returns that bit, or -1.
    __device__ int top(int start, int end) const {
        return start < end && byte(end - 1) ? 8 * (end - 1) + 31 - __clz(byte(end - 1)) : -1;
    }
};

const int LITERAL_LENGTHS = 0, OFFSETS = 1, MATCH_LENGTHS = 2, WEIGHTS = 3;
const int MAX_BLOCK = 1 << 17, MAX_CODE_BITS = 11, MAX_OFFSET_BITS = 24;
const int FRAMES = 4;  // that a block takes; they share its instructions, which set the pace
#ifndef LANES
#define LANES 4  // threads for a frame: one for each stream of its literals
#endif

__constant__ u8 SYMBOLS[4] = {36, 32, 53, 12}, MAX_LOG[4] = {9, 8, 9, 6};
__constant__ u8 EXTRA_BITS[2][21] = {
    {1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
    {1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
};
__constant__ signed char PREDEFINED[3][53] = {
    {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1,  1,  2,  2,
     2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1},
    {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1},
    {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,  1,  1,  1,  1,  1,  1, 1,
     1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1},
};

// The bytes of a state: its symbol, the bits to read for the next state, and that state's base.
// The symbol's own extra bits lie above the 9 bits of the base.
__device__ __forceinline__ u32 symbol_of(u32 state) { return state & 255; }
__device__ __forceinline__ u32 step_bits(u32 state) { return state >> 8 & 255; }
__device__ __forceinline__ u32 next_base(u32 state) { return state >> 16 & 511; }
__device__ __forceinline__ u32 extra_bits(u32 state) { return state >> 25; }

__device__ u32 extra_bits_of(int kind, int symbol) {
    if (kind == LITERAL_LENGTHS) return symbol < 16 ? 0 : EXTRA_BITS[0][symbol - 16];
    if (kind == MATCH_LENGTHS) return symbol < 32 ? 0 : EXTRA_BITS[1][symbol - 32];
    return symbol;
}

struct Tables {
    union {
        u32 states[3][512];
        struct {
            u32 weight_states[64];
            u8 code_bits[1 << MAX_CODE_BITS];
        };
    };
    u32 least[2][53];  // literal and match lengths, by symbol
    short counts[53];
    int log[3];  // of each table's size, or -1 before the first
};

// Reads a distribution into `counts`, and moves `at` past it. Returns its log, or -1.
__device__ int read_counts(Frame frame, int& at, int end, int kind, short* counts) {
    if (at >= end) return -1;
    int bit = 8 * at + 4, symbol = 0;
    const int log = 5 + (frame.byte(at) & 15);
    if (log > MAX_LOG[kind]) return -1;
    for (int i = 0; i < 53; i++) counts[i] = 0;
    for (int left = 1 << log; left;) {
        if (symbol >= SYMBOLS[kind] || bit >= 8 * end) return -1;
        const int width = 32 - __clz(left + 1), low = (1 << (width - 1)) - 1;
        const int spare = (1 << width) - 2 - left;
        int value = frame.bits(bit, width);
        bit += width;
        if ((value & low) < spare) value &= low, bit--;
        else if (value > low) value -= spare;
        counts[symbol++] = value - 1;
        left -= value ? value - 1 : 1;
        for (int zeros = value == 1 ? 3 : 0; zeros == 3; bit += 2) {
            if (bit >= 8 * end) return -1;
            symbol += zeros = frame.bits(bit, 2);
        }
    }
    at = (bit + 7) / 8;
    return at <= end ? log : -1;
}

// Uses up `counts`, which add up to the table's size.
__device__ void build_states(u32* states, int log, int kind, short* counts) {
    const int size = 1 << log, step = (size >> 1) + (size >> 3) + 3;
    int rare = size, place = 0;
    for (int symbol = 0; symbol < SYMBOLS[kind]; symbol++)
        if (counts[symbol] < 0) states[--rare] = symbol;
    for (int symbol = 0; symbol < SYMBOLS[kind]; symbol++) {
        for (int i = counts[symbol]; i > 0; i--) {
            states[place] = symbol;
            do place = (place + step) & (size - 1);
            while (place >= rare);
        }
        if (counts[symbol] < 0) counts[symbol] = 1;
    }
    for (int i = 0; i < size; i++) {
        const u32 symbol = states[i], next = counts[symbol]++, width = log - (31 - __clz(next));
        states[i] |= width << 8 | ((next << width) - size) << 16 | extra_bits_of(kind, symbol) << 25;
    }
}

// Reads a Huffman tree into `code_bits`, and moves `at` past it. Returns its depth, or 0.
__device__ int read_tree(Frame frame, int& at, int end, Tables& tables) {
    if (at >= end) return 0;
    const int header = frame.byte(at++);
    const int stop = at + (header < 128 ? header : (header - 126) / 2);
    if (stop > end) return 0;
    int with_weight[16] = {};
    if (header >= 128) {
        for (int i = 0; i < header - 127; i++)
            with_weight[frame.byte(at + i / 2) >> (i & 1 ? 0 : 4) & 15]++;
    } else {
        const int log = read_counts(frame, at, stop, WEIGHTS, tables.counts);
        if (log < 0) return 0;
        u32* states = tables.weight_states;
        build_states(states, log, WEIGHTS, tables.counts);
        int bit = frame.top(at, stop) - 2 * log;
        if (bit < 8 * at) return 0;
        u32 state = states[frame.bits(bit + log, log)], other = states[frame.bits(bit, log)];
        for (int weights = 2;; weights++) {
            if (weights > 255) return 0;
            with_weight[symbol_of(state)]++;
            if ((bit -= step_bits(state)) < 8 * at) break;
            const u32 next = states[next_base(state) + frame.bits(bit, step_bits(state))];
            state = other, other = next;
        }
        with_weight[symbol_of(other)]++;
    }
    at = stop;
    int total = 0;
    for (int weight = 1; weight < 16; weight++) total += with_weight[weight] << (weight - 1);
    const int depth = 32 - __clz(total), last = (1 << depth) - total;
    if (!total || depth > MAX_CODE_BITS || last & (last - 1)) return 0;
    with_weight[32 - __clz(last)]++;
    if (with_weight[1] < 2) return 0;
    for (int weight = 1, code = 0; weight <= depth; weight++)
        for (int i = with_weight[weight] << (weight - 1); i; i--)
            tables.code_bits[code++] = depth + 1 - weight;
    return depth;
}

__device__ bool check_stream(Frame frame, int start, int end, int count, int depth,
                             const u8* code_bits) {
    int bit = frame.top(start, end);
    const int shift = 32 - depth;
    for (; count > 1 && bit > 8 * start; count -= 2) {
        const u32 window = frame.window(bit - 32), first = code_bits[window >> shift];
        bit -= first + code_bits[window << first >> shift];
    }
    if (count == 1 && bit > 8 * start) count--, bit -= code_bits[frame.window(bit - 32) >> shift];
    return !count && bit == 8 * start;
}

struct Literals {
    int type, streams, count, start, end;
};

// The header may reach past the block, and then so does `end`.
__device__ Literals read_literals(Frame frame, int at) {
    const u32 word = frame.window(8 * at);
    const int type = word & 3, format = word >> 2 & 3;
    if (type < 2) {
        const int bytes = format == 1 ? 2 : format == 3 ? 3 : 1;
        const int count = (word & ((1 << 8 * bytes) - 1)) >> (bytes == 1 ? 3 : 4);
        return {type, 0, count, at + bytes, at + bytes + (type ? 1 : count)};
    }
    const int width = format < 2 ? 10 : 6 + 4 * format, start = at + (4 + 2 * width) / 8;
    const int stored = frame.bits(8 * at + 4 + width, width);
    return {type, format ? 4 : 1, (int)frame.bits(8 * at + 4, width), start, start + stored};
}

// All lanes of the frame call this together, and get the same answer.
__device__ bool check_literals(Frame frame, Literals literals, int& depth, Tables& tables) {
    if (literals.type < 2) return true;
    const int lane = threadIdx.x % LANES;
    const u32 lanes = ((1 << LANES) - 1) << (threadIdx.x - lane);
    int at = literals.start;
    if (literals.type == 2) {
        __syncwarp(lanes);
        if (!lane) depth = read_tree(frame, at, literals.end, tables);
        __syncwarp(lanes);
        depth = __shfl_sync(lanes, depth, 0, LANES), at = __shfl_sync(lanes, at, 0, LANES);
    }
    const bool four = literals.streams == 4;
    if (!depth || literals.count < (four ? 6 : 1) || at + 6 * four >= literals.end) return false;
    const int each = four ? (literals.count + 3) / 4 : literals.count;
    bool valid = true;
    for (int stream = lane; stream < literals.streams; stream += LANES) {
        int start = at + 6 * four;
        for (int i = 0; i < stream; i++) start += frame.bits(8 * at + 16 * i, 16);
        const bool last = stream == literals.streams - 1;
        const int end = last ? literals.end : start + frame.bits(8 * at + 16 * stream, 16);
        const int count = last ? literals.count - stream * each : each;
        valid &= end <= literals.end && check_stream(frame, start, end, count, depth, tables.code_bits);
    }
    return __all_sync(lanes, valid);
}

__device__ bool read_table(Frame frame, int& at, int end, int kind, int mode, Tables& tables) {
    int& log = tables.log[kind];
    if (mode == 1) {
        if (at >= end || frame.byte(at) >= SYMBOLS[kind]) return false;
        const u32 symbol = frame.byte(at++);
        log = 0, tables.states[kind][0] = symbol | extra_bits_of(kind, symbol) << 25;
    } else if (mode != 3) {
        for (int i = 0; i < 53; i++) tables.counts[i] = PREDEFINED[kind][i];
        log = mode ? read_counts(frame, at, end, kind, tables.counts) : kind == OFFSETS ? 5 : 6;
        if (log >= 0) build_states(tables.states[kind], log, kind, tables.counts);
    }
    return log >= 0;
}

struct History {
    int size, window;
    int recent[3];
};

// Adds what the block produces to `history`.
__device__ bool check_sequences(Frame frame, int at, int end, int literals, History& history,
                                Tables& tables) {
    int count = frame.byte(at++);
    if (!count) return history.size += literals, at == end;
    if (count == 255) count = 0x7F00 + frame.bits(8 * at, 16), at += 2;
    else if (count >= 128) count = (count - 128 << 8) + frame.byte(at++);
    if (!count || at >= end) return false;
    const int modes = frame.byte(at++);
    if (modes & 3) return false;
    for (int kind = 0; kind < 3; kind++)
        if (!read_table(frame, at, end, kind, modes >> (6 - 2 * kind) & 3, tables)) return false;

    int bit = frame.top(at, end);
    u32 state[3];
#pragma unroll
    for (int kind = 0; kind < 3; kind++) {
        if ((bit -= tables.log[kind]) < 8 * at) return false;
        state[kind] = tables.states[kind][frame.bits(bit, tables.log[kind])];
    }
    int size = history.size, first = history.recent[0], second = history.recent[1];
    int third = history.recent[2];
    const int limit = size + MAX_BLOCK;
    while (count--) {
        const u32 run = state[LITERAL_LENGTHS], far = state[OFFSETS], match = state[MATCH_LENGTHS];
        const int offset_bit = bit - extra_bits(far);
        const int length_bit = offset_bit - extra_bits(match) - extra_bits(run);
        bit = length_bit - (count ? step_bits(run + far + match) : 0);
        if (bit < 8 * at || extra_bits(far) > MAX_OFFSET_BITS) return false;

        u32 steps = frame.window(bit);
#pragma unroll
        for (int turn = 1; turn <= 3; turn++) {
            const int kind = turn % 3, width = step_bits(state[kind]);
            state[kind] = tables.states[kind][next_base(state[kind]) + (steps & (1 << width) - 1)];
            steps >>= width;
        }
        const u32 lengths = frame.window(length_bit);
        const int taken = tables.least[0][symbol_of(run)] + (lengths & (1 << extra_bits(run)) - 1);
        const int copied = tables.least[1][symbol_of(match)] +
                           (lengths >> extra_bits(run) & (1 << extra_bits(match)) - 1);
        const int code = (1 << extra_bits(far)) + frame.bits(offset_bit, extra_bits(far));
        const int choice = code > 3 ? 4 : code - 1 + !taken;
        const int offset = choice == 4   ? code - 3
                           : choice == 3 ? first - 1
                           : choice == 2 ? third
                           : choice == 1 ? second
                                         : first;
        third = choice > 1 ? second : third, second = choice ? first : second, first = offset;
        literals -= taken, size += taken;
        if (literals < 0 || !offset || offset > min(size, history.window) || size > limit)
            return false;
        size += copied;
    }
    history = {size + literals, history.window, {first, second, third}};
    return bit == 8 * at;
}

// Moves `at` past the header. Returns the window's size, or 0.
__device__ int read_header(Frame frame, int& at, int end, int size) {
    if (end - at < 9 || frame.window(8 * at) != 0xFD2FB528) return 0;
    const int flags = frame.byte(at + 4), whole = flags >> 5 & 1;
    const int width = flags >> 6 ? 1 << (flags >> 6) : whole;
    const int exponent = frame.byte(at + 5) >> 3, eighths = 8 + (frame.byte(at + 5) & 7);
    at += 6 - whole + width;
    if (flags & 31 || at > end || (!whole && exponent > 17)) return 0;
    u64 stated = 0;
    for (int i = 1; i <= width; i++) stated = stated << 8 | frame.byte(at - i);
    if (width && stated + 256 * (width == 2) != size) return 0;
    return whole ? size : eighths << (7 + exponent);
}

__device__ bool check_frame(Frame frame, int at, int end, int size, bool sequences, Tables& tables) {
    History history = {0, read_header(frame, at, end, size), {1, 4, 8}};
    if (!history.window) return false;
    const int most = min(history.window, MAX_BLOCK);
    int depth = 0;
    // nvCOMP's scratch memory has to hold a record of each block.
    for (int blocks = 8 + size / 8192; blocks && at + 3 <= end; blocks--) {
        const int header = frame.bits(8 * at, 24), type = header >> 1 & 3, length = header >> 3;
        const int start = at + 3, before = history.size;
        at = start + (type == 1 ? 1 : length);
        if (type == 3 || length > most || at > end || (type == 2 && length < 3)) return false;
        if (type == 2) {
            const Literals literals = read_literals(frame, start);
            if (literals.end >= at || literals.count > most) return false;
            if (!(sequences ? check_sequences(frame, literals.end, at, literals.count, history, tables)
                            : check_literals(frame, literals, depth, tables)))
                return false;
        } else {
            history.size += length;
        }
        if (history.size - before > most || history.size > size) return false;
        if (header & 1) return at == end && (!sequences || history.size == size);
    }
    return false;
}

// Two blocks take each frame: one its literals, and one its sequences.
extern "C" __global__ void check_zstd(const u64* addresses, const u64* lengths, int count, int size,
                                      u32* refused) {
    __shared__ Tables all_tables[FRAMES];
    Tables& tables = all_tables[threadIdx.x / LANES];
    const int chunk = blockIdx.x / 2 * FRAMES + threadIdx.x / LANES;
    if (chunk >= count) return;
    const int start = addresses[chunk] & 3;
    const bool sequences = blockIdx.x & 1;
    if (sequences) {
        if (threadIdx.x % LANES) return;
        for (int kind = 0; kind < 3; kind++) tables.log[kind] = -1;
        for (int kind = LITERAL_LENGTHS; kind <= MATCH_LENGTHS; kind += 2)
            for (int symbol = 0, least = kind ? 3 : 0; symbol < SYMBOLS[kind]; symbol++)
                tables.least[kind / 2][symbol] = least, least += 1 << extra_bits_of(kind, symbol);
    }
    const Frame frame = {(const u32*)(addresses[chunk] - start)};
    if (!check_frame(frame, start, start + lengths[chunk], size, sequences, tables))
        atomicOr(refused + chunk, 1);
}
