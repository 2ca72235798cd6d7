// Puts frames of unequal lengths end to end, a block for each, so that only their bytes are
// downloaded.

extern "C" __global__ void pack(const u64* sources, const u64* lengths, const u64* destinations) {
    const u8* __restrict__ src = (const u8*)sources[blockIdx.x];
    u8* __restrict__ dst = (u8*)destinations[blockIdx.x];
    const int length = lengths[blockIdx.x];
#pragma unroll 8
    for (int at = threadIdx.x; at < length; at += blockDim.x) dst[at] = src[at];
}
