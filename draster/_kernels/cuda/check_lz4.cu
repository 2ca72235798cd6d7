// Tells whether each chunk is numcodecs' LZ4 of `size` bytes: that size, and then one whole block.

// Adds the bytes that continue a length of 15. Returns -1 if the block ends first.
__device__ int length_of(int length, const u8* data, int& at, int end, int size) {
    for (int more = length == 15 ? 255 : 0; more == 255; length += more) {
        if (at >= end || length > size) return -1;
        more = data[at++];
    }
    return length;
}

__device__ bool check_block(const u8* data, int end, int size) {
    if (end < 5 || (data[0] | data[1] << 8 | data[2] << 16 | (u32)data[3] << 24) != size)
        return false;
    for (int at = 4, made = 0; at < end;) {
        const int token = data[at++], literals = length_of(token >> 4, data, at, end, size);
        if (literals < 0) return false;
        at += literals, made += literals;
        if (at >= end) return at == end && made == size;
        // The last match starts 12 bytes or more before the end, and leaves 5.
        if (at + 2 > end || made > size - 12) return false;
        const int offset = data[at] | data[at + 1] << 8;
        const int match = length_of(token & 15, data, at += 2, end, size);
        if (!offset || offset > made || match < 0 || (made += match + 4) > size - 5) return false;
    }
    return false;
}

// One block of one thread takes each chunk.
extern "C" __global__ void check_lz4(const u64* addresses, const u64* lengths, int count, int size,
                                     u32* refused) {
    const int chunk = blockIdx.x;
    if (chunk < count) refused[chunk] = !check_block((const u8*)addresses[chunk], lengths[chunk], size);
}
