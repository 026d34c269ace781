// A kernel for tests, which shows that a mapping can be read and written from device code.
//
// After a change, run `python kernel/check.py --write` to regenerate add_one.ptx.

typedef unsigned char uint8_t;
typedef unsigned long uint64_t;

// Adds 1, wrapping, to each of the `len` bytes at `p`, under any one-dimensional grid.
extern "C" __global__ void add_one(uint8_t *p, uint64_t len) {
    const uint64_t threads = uint64_t(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (uint64_t at = uint64_t(blockIdx.x) * blockDim.x + threadIdx.x; at < len; at += threads) {
        p[at] += 1;
    }
}
