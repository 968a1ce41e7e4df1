// y[t · top_k + s] = factor · (D · x · Wᵀ + bias), with W and its outer scale D from the expert in token t's slot s.
//
// The grid is (blocks of W's rows, experts). A block finds its tokens in the routing bitmap, and leaves without reading
// a weight if there are none. The launcher also defines EXPERTS, and MAX_TOKENS for the bitmap's rows.
#include "multiply.cuh"

constexpr int ROW_BYTES = (EXPERTS + 7) / 8, ROW_WORDS = (EXPERTS + 31) / 32;

// The position of the set bit that has n others below it, or −1.
__device__ inline int nth_bit(const unsigned* words, int count, int n) {
    for (int word = 0; word < count; ++word) {
        unsigned bits = words[word];
        if (n < __popc(bits)) {
            while (n--) bits &= bits - 1;
            return 32 * word + __ffs(bits) - 1;
        }
        n -= __popc(bits);
    }
    return -1;
}

// The nth of the experts that any token chose, or −1.
__device__ inline int nth_chosen_expert(const unsigned char* bitmap, int tokens, int n) {
    __shared__ unsigned chosen[ROW_WORDS];
    for (int word = warp(); word < ROW_WORDS; word += WARPS) {
        unsigned bits = 0;
        for (int token = lane(); token < tokens; token += 32) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {  // by the byte, since rows are not aligned
                if (4 * word + i < ROW_BYTES) bits |= unsigned(bitmap[token * ROW_BYTES + 4 * word + i]) << 8 * i;
            }
        }
        bits = __reduce_or_sync(ALL_LANES, bits);
        if (lane() == 0) chosen[word] = bits;
    }
    __syncthreads();
    return nth_bit(chosen, ROW_WORDS, n);
}

// The index t · top_k + slot of a token-expert pair, or −1 if the token's row has top_k bits before this expert's.
__device__ inline int pair_of(const unsigned char* bitmap, int token, int expert, int top_k) {
    const unsigned char* row = bitmap + token * ROW_BYTES;
    int slot = __popc(row[expert / 8] & ((1 << expert % 8) - 1));
#pragma unroll 16
    for (int byte = 0; byte < ROW_BYTES; ++byte) slot += byte < expert / 8 ? __popc(row[byte]) : 0;
    return slot < top_k ? token * top_k + slot : -1;
}

struct Listed {
    const int *sources, *pairs;
    const float* factors;
    int count;

    __device__ int source(int token) const { return sources[min(token, count - 1)]; }
    __device__ int target(int token) const { return pairs[token]; }
    __device__ float factor(int pair) const { return factors ? factors[pair] : 1; }
};

// Without `factors`, x has a row for each token. With them, x and `factors` have one for each token-expert pair.
extern "C" __global__ void __launch_bounds__(THREADS)
    experts(const Bits16* x, const Tile* w, const float* outer_scales, const Bits16* bias, Bits16* y,
            const unsigned char* bitmap, const float* factors, int tokens, int top_k, int n, int k) {
    __shared__ unsigned takers[MAX_TOKENS / 32];
    __shared__ int sources[TOKENS], pairs[TOKENS];

    // With fewer pairs than experts, the grid is only as high as there are pairs.
    int expert = gridDim.y < EXPERTS ? nth_chosen_expert(bitmap, tokens, blockIdx.y) : blockIdx.y;
    if (expert < 0 || expert >= EXPERTS) return;
    Product p{x, w, outer_scales + OUTER_SCALES * expert, bias ? bias + (long long)expert * n : nullptr, y, n, k};
    p.w += (long long)expert * p.row_tiles() * p.sum_tiles();

    int words = (tokens + 31) / 32, count = 0;
    for (int word = warp(); word < words; word += WARPS) {
        int token = 32 * word + lane();
        bool takes = token < tokens && bitmap[token * ROW_BYTES + expert / 8] >> expert % 8 & 1;
        unsigned bits = __ballot_sync(ALL_LANES, takes);
        if (lane() == 0) takers[word] = bits;
    }
    __syncthreads();
    for (int word = 0; word < words; ++word) count += __popc(takers[word]);

    for (int first = 0; first < count; first += TOKENS) {
        Listed listed{sources, pairs, factors, min(count - first, TOKENS)};
        for (int i = threadIdx.x; i < listed.count; i += THREADS) {
            int token = nth_bit(takers, words, first + i);
            pairs[i] = pair_of(bitmap, token, expert, top_k);
            sources[i] = factors ? max(pairs[i], 0) : token;
        }
        __syncthreads();
        multiply(p, listed);
        __syncthreads();
    }
}
