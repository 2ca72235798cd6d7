// Tells for each chunk, a block for each, whether it differs from the chunk at `other`.

extern "C" __global__ void differs(const u64* addresses, const u8* other, int length, u32* found) {
    const u64 chunk = addresses[blockIdx.x];
    int any = 0;
    for (int start = 0; start < length && !any; start += 16 * blockDim.x) {
        const int at = start + 16 * threadIdx.x, bytes = min(length - at, 16);
        if (bytes == 16) {
            const uint4 a = global<uint4>(chunk + at), b = *(const uint4*)(other + at);
            any = a.x != b.x || a.y != b.y || a.z != b.z || a.w != b.w;
        } else {
            for (int i = 0; i < bytes; i++) any |= global<u8>(chunk + at + i) != other[at + i];
        }
        any = __syncthreads_or(any);
    }
    if (!threadIdx.x) found[blockIdx.x] = any;
}
