// Gather-scatter copy: one launch moves a whole list of blocks, a warp to a block.
//
// After a change, run `python kernel/check.py --write` to regenerate copy_blocks.ptx.

// NVRTC has no standard headers. These match <stdint.h> on 64-bit Linux.
typedef unsigned char uint8_t;
typedef unsigned int uint32_t;
typedef unsigned long uint64_t;

constexpr uint32_t WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;

// A load from a peer GPU takes microseconds, so each lane issues this many before its first
// store. With 16-byte words, a warp moves 4 KiB in one round trip.
constexpr uint32_t LOADS_IN_FLIGHT = 8;

struct alignas(16) Word16 {
    uint64_t low, high;
};

template <typename Word>
static __device__ __forceinline__ void copy_words(Word *dst, const Word *src, uint64_t count,
                                                  uint32_t lane) {
#pragma unroll 1
    for (uint64_t at = lane; at < count; at += WARP * LOADS_IN_FLIGHT) {
        const uint64_t left = count - at;
        Word words[LOADS_IN_FLIGHT] = {};
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) {
            if (i * WARP < left) words[i] = src[at + i * WARP];
        }
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) {
            if (i * WARP < left) dst[at + i * WARP] = words[i];
        }
    }
}

// `dst` and `src` are equal modulo the word size, so one head aligns both.
template <typename Word>
static __device__ __forceinline__ void copy_as(uint64_t dst, uint64_t src, uint64_t len,
                                               uint32_t lane) {
    const uint64_t gap = (0 - dst) % sizeof(Word);
    const uint64_t head = gap < len ? gap : len;
    const uint64_t words = (len - head) / sizeof(Word);
    const uint64_t tail_at = head + words * sizeof(Word);

    copy_words((Word *)(dst + head), (const Word *)(src + head), words, lane);

    // Head and tail are each under 16 bytes, so one byte a lane covers both.
    const uint64_t at = lane < head ? lane : tail_at + (lane - head);
    if (sizeof(Word) > 1 && at < len) *(uint8_t *)(dst + at) = *(const uint8_t *)(src + at);
}

static __device__ __forceinline__ void copy_block(uint64_t dst, uint64_t src, uint64_t len,
                                                  uint32_t lane) {
    const uint64_t skew = dst ^ src;
    if (skew % 16 == 0) {
        copy_as<Word16>(dst, src, len, lane);
    } else if (skew % 8 == 0) {
        copy_as<uint64_t>(dst, src, len, lane);
    } else if (skew % 4 == 0) {
        copy_as<uint32_t>(dst, src, len, lane);
    } else {
        copy_as<uint8_t>(dst, src, len, lane);
    }
}

// Copies `lens[i]` bytes from `srcs[i]` to `dsts[i]` for each `i` below `count`, in no set order.
// The grid is one-dimensional, and the threads of a CTA are a multiple of 32.
extern "C" __global__ void cic_copy_blocks(const uint64_t *dsts, const uint64_t *srcs,
                                           const uint64_t *lens, uint64_t count) {
    const uint32_t lane = threadIdx.x % WARP;
    const uint32_t warps = gridDim.x * (blockDim.x / WARP);
    // Neighbouring batches go to different CTAs, so that a short list still uses every SM.
    const uint32_t warp = threadIdx.x / WARP * gridDim.x + blockIdx.x;

    // The descriptors are in host memory, so a warp reads a batch of them at once, one to a lane.
    // A short list gets smaller batches, or most warps would have nothing to do.
    const uint32_t batch =
        count < uint64_t(warps) * WARP ? (uint32_t(count) + warps - 1) / warps : WARP;

    for (uint64_t first = uint64_t(warp) * batch; first < count; first += uint64_t(warps) * batch) {
        const uint32_t held = count - first < batch ? uint32_t(count - first) : batch;
        uint64_t dst = 0, src = 0, len = 0;
        if (lane < held) {
            dst = dsts[first + lane];
            src = srcs[first + lane];
            len = lens[first + lane];
        }
#pragma unroll 1
        for (uint32_t holder = 0; holder < held; holder++) {
            const uint64_t block_dst = __shfl_sync(ALL_LANES, dst, holder);
            const uint64_t block_src = __shfl_sync(ALL_LANES, src, holder);
            const uint64_t block_len = __shfl_sync(ALL_LANES, len, holder);
            copy_block(block_dst, block_src, block_len, lane);
        }
    }
}
