// y [m, n] = D · x · Wᵀ + bias, where D is the outer scale. The grid is
// (blocks of W's rows, blocks of tokens × SUM_BLOCKS).
#include "multiply.cuh"

struct Consecutive {
    int first, count;

    __device__ int source(int token) const { return first + token; }
    __device__ int target(int token) const { return source(token); }
    __device__ float factor(int) const { return 1; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
#if SUM_BLOCKS > 1
    CLUSTER(SUM_BLOCKS)
#endif
    dense(const Bits16* x, const Tile* w, const float* outer_scale, const Bits16* bias, Bits16* y, int m, int n, int k) {
    int first = blockIdx.y / SUM_BLOCKS * TOKENS;
    multiply(Product{x, w, outer_scale, bias, y, n, k}, Consecutive{first, min(m - first, TOKENS)});
}
