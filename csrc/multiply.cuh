// One block's share of y = D · x · Wᵀ + bias, in the launcher's DTYPE: ROWS of W's rows, for up to TOKENS rows of x.
//
// W is the 16-row operand of `mma`, and tokens go eight to a tile. A step multiplies one stage of shared memory while
// the copies into the others are under way.
#pragma once

#include "stages.cuh"

// After the last step, the stages' memory holds the partial sums. The padding keeps a warp's stores in different banks.
using PartialSums = float[SUM_WARPS][TOKENS][ROWS + 4];

// One warp's sums. The order of a sum's terms is free, so a lane gives `mma` its own 32 consecutive values of a row of
// W, eight at a time, and the same ones of x.
class Multiplier {
    float sums[WARP_TILES][TOKEN_TILES][4] = {};
    Address x_places[4], codes_place, scales_place;

public:
    __device__ Multiplier() {
        const Tile& tile = first_stage().w[sum_warp()][first_tile()];
        codes_place = kept(address_of(&tile.codes[0][lane()])), scales_place = kept(address_of(&tile.scales[lane()]));
#pragma unroll
        for (int i = 0, token = lane() / 4; i < 4; ++i) {
            const Run& run = first_stage().x[sum_warp()][token];
            x_places[i] = kept(address_of(&run.pieces[Run::place(token, lane() % 4 * 4 + i)]));
        }
    }

    // Multiply one stage. The copies into the `free` one start in the middle, where the tensor cores are busy.
    template <int TILES> __device__ void step(unsigned stage, Loader& loader, unsigned free) {
        unsigned codes[TILES][2][4], scales[TILES][2];
#pragma unroll
        for (int r = 0; r < TILES; ++r) {
            unsigned bytes = load_word(scales_place + stage + r * TILE_BYTES);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                load_words(codes[r][half], codes_place + stage + r * TILE_BYTES + half * 512);
                scales[r][half] = decode_scales<DTYPE>(bytes, half);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (i == (TOKEN_TILES > 2)) loader.start<TILES>(free);
            unsigned w[TILES][2][4], x[4];
#pragma unroll
            for (int r = 0; r < TILES; ++r) {
                decode<DTYPE>(w[r][0], codes[r][0][i], scales[r][0], i / 2);
                decode<DTYPE>(w[r][1], codes[r][1][i], scales[r][1], i / 2);
            }
#pragma unroll
            for (int t = 0; t < TOKEN_TILES; ++t) {
                load_words(x, x_places[i] + stage + 8 * t * sizeof(Run));
#pragma unroll
                for (int r = 0; r < TILES; ++r) {
                    mma<DTYPE>(sums[r][t], w[r][0][0], w[r][1][0], w[r][0][1], w[r][1][1], x[0], x[1]);
                    mma<DTYPE>(sums[r][t], w[r][0][2], w[r][1][2], w[r][0][3], w[r][1][3], x[2], x[3]);
                }
            }
        }
    }

    __device__ void share(PartialSums& partial) const {
#pragma unroll
        for (int r = 0; r < WARP_TILES; ++r) {
            if (r == WARP_TILES - 1 && !full_warp()) break;
#pragma unroll
            for (int t = 0; t < TOKEN_TILES; ++t) {
                int token = 8 * t + lane() % 4 * 2, row = (first_tile() + r) * TILE_ROWS + lane() / 4;
#pragma unroll
                for (int i = 0; i < 4; ++i) partial[sum_warp()][token + i % 2][row + i / 2 * 8] = sums[r][t][i];
            }
        }
    }
};

// Add the cluster's sums, always in one order, and write four neighbours of y at a time. Its blocks share the tokens.
template <typename Tokens>
__device__ inline void store(const Product& p, const Tokens& tokens, const PartialSums& partial, float scale) {
    int width = p.row_tiles() * TILE_ROWS, own_tokens = (tokens.count - sum_block() + SUM_BLOCKS - 1) / SUM_BLOCKS;
    for (int at = 4 * threadIdx.x; at < own_tokens * ROWS; at += 4 * THREADS) {
        int token = at / ROWS * SUM_BLOCKS + sum_block(), row = at % ROWS;
        int column = blockIdx.x * ROWS + row, target = tokens.target(token);
        if (target < 0 || column >= width) continue;
        float y[4] = {}, factor = tokens.factor(target);
#pragma unroll
        for (int part = 0; part < SUM_BLOCKS * SUM_WARPS; ++part) {
            const void* place = &partial[part % SUM_WARPS][token][row];
            if constexpr (SUM_BLOCKS > 1) place = in_block(part / SUM_WARPS, place);
            float4 sums = *static_cast<const float4*>(place);
            y[0] += sums.x, y[1] += sums.y, y[2] += sums.z, y[3] += sums.w;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            float bias = p.bias && column + i < p.n ? widen<DTYPE>(p.bias[column + i]) : 0.0f;
            // The second half's scale is read only here, since one more register across the sum would spill.
            bool second = OUTER_SCALES == 2 && column + i >= p.n / 2;
            y[i] = (y[i] * (second ? p.outer_scale[1] * GAIN : scale) + bias) * factor;
        }
        uint2 pairs = {narrow_pair<DTYPE>(y[0], y[1]), narrow_pair<DTYPE>(y[2], y[3])};
        *reinterpret_cast<uint2*>(p.y + (long long)target * width + column) = pairs;
    }
}

// `tokens` has a `count` from 1 to TOKENS. It maps each token to its `target` row in y or −1, and a target to its
// `factor`. It must give a `source` row in x even for tokens past the count, although those rows are not read.
template <typename Tokens> __device__ inline void multiply(const Product& p, const Tokens& tokens) {
    constexpr int FEWER = FULL_WARPS == ROW_WARPS ? WARP_TILES : WARP_TILES - 1;
    constexpr unsigned LAST = (STAGES - 1) * sizeof(Stage);
    const bool full = __ballot_sync(ALL_LANES, full_warp());  // which tells the compiler that no warp diverges on it
    Loader loader(p, tokens);
#pragma unroll
    for (unsigned stage = 0; stage < LAST; stage += sizeof(Stage)) {
        full ? loader.start<WARP_TILES>(stage) : loader.start<FEWER>(stage);
    }

    float outer_scale = *p.outer_scale;
    Multiplier multiplier;
    unsigned stage = 0, free = LAST;
#pragma unroll 1
    for (int left = p.sum_tiles() - sum_block() * SUM_WARPS; left > 0; left -= TILE_STRIDE) {
        await_copy_groups<STAGES - 2>();
        __syncthreads();  // all copies into this stage have landed, and no warp still reads the one before
        full ? multiplier.step<WARP_TILES>(stage, loader, free) : multiplier.step<FEWER>(stage, loader, free);
        free = stage, stage = stage == LAST ? 0 : stage + sizeof(Stage);
    }
    await_copy_groups<0>();
    __syncthreads();

    PartialSums& partial = *reinterpret_cast<PartialSums*>(shared_bytes());
    multiplier.share(partial);
    SUM_BLOCKS > 1 ? sync_cluster() : __syncthreads();
    store(p, tokens, partial, outer_scale * GAIN);
    if constexpr (SUM_BLOCKS > 1) sync_cluster();  // a block's memory must last while the others read it
}
