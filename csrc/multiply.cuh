// One block's share of y = D · x · Wᵀ + bias: ROWS of W's rows, for up to TOKENS rows of x.
//
// The launcher defines DTYPE and the launch shape: TOKEN_TILES, WARP_TILES, ROW_WARPS, SUM_WARPS and STAGES. W is the
// 16-row operand of `mma`, and tokens go eight to a tile. A warp owns WARP_TILES tiles of rows, and every SUM_WARPS-th
// tile along K. A step multiplies one stage of shared memory while the copies into the others are under way.
#pragma once

#include "decode.cuh"

constexpr int WARPS = ROW_WARPS * SUM_WARPS, THREADS = 32 * WARPS;
constexpr int TOKENS = 8 * TOKEN_TILES, ROWS = ROW_WARPS * WARP_TILES * TILE_ROWS;

// 128 values of one token, in pieces of 16 bytes. Piece p of token t lies at `place`, which spreads over all banks
// both the eight neighbours that are copied together and the pieces 4q + i of two tokens that are read together.
struct Run {
    uint4 pieces[16];
    __device__ static int place(int token, int piece) { return piece ^ (piece >> 3 << 1) ^ (token & 1); }
};

struct Tile {
    uint4 codes[2][32];
    unsigned scales[32];
};
static_assert(sizeof(Tile) == TILE_BYTES);

struct Stage {
    Run x[SUM_WARPS][TOKENS];
    Tile w[WARPS][WARP_TILES];
};

// After the last step the stages' memory holds these. The padding keeps a warp's stores in different banks.
using PartialSums = float[SUM_WARPS][TOKENS][ROWS + 4];
using Sums = float[WARP_TILES][TOKEN_TILES][4];

// x is [·, k] with k a multiple of 8, W [n, k] in tiles, the bias [n] or null, and y [·, n rounded up to whole tiles].
struct Product {
    const Bits16* x;
    const Tile* w;
    float outer_scale;
    const Bits16* bias;
    Bits16* y;
    int n, k;

    __device__ int row_tiles() const { return (n + TILE_ROWS - 1) / TILE_ROWS; }
    __device__ int sum_tiles() const { return (k + TILE_COLUMNS - 1) / TILE_COLUMNS; }
};

// A warp's place in the block, and a thread's in the warp.
__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int row_warp() { return warp() / SUM_WARPS; }
__device__ inline int sum_warp() { return warp() % SUM_WARPS; }

// One thread's copies: a piece of each of a few tokens, and its lane's part of its warp's tiles.
class Loader {
    static constexpr int PIECES = 16 * SUM_WARPS, TOKEN_STRIDE = THREADS / PIECES;
    static constexpr int OWN_TOKENS = (TOKENS + TOKEN_STRIDE - 1) / TOKEN_STRIDE;
    const int piece = threadIdx.x % PIECES, first_token = threadIdx.x / PIECES;
    const Product& p;
    int sources[OWN_TOKENS];
    const Tile* w[WARP_TILES];

public:
    template <typename Tokens> __device__ Loader(const Product& p, const Tokens& tokens) : p(p) {
#pragma unroll
        for (int i = 0; i < OWN_TOKENS; ++i) {
            int token = first_token + i * TOKEN_STRIDE;
            sources[i] = token < TOKENS ? tokens.source(token) : -1;
        }
#pragma unroll
        for (int r = 0; r < WARP_TILES; ++r) {  // tiles past the end repeat the last, and are not stored
            int tile = min(int(blockIdx.x * ROW_WARPS + row_warp()) * WARP_TILES + r, p.row_tiles() - 1);
            w[r] = p.w + (long long)tile * p.sum_tiles() + sum_warp();
        }
    }

    // An absent token keeps whatever bits are there: they reach only its own sums.
    __device__ void start(Stage& stage, int step) const {
        if (step * SUM_WARPS + sum_warp() < p.sum_tiles()) {
#pragma unroll
            for (int r = 0; r < WARP_TILES; ++r) {
                const uint4* from = reinterpret_cast<const uint4*>(w[r] + step * SUM_WARPS) + lane();
                uint4* to = reinterpret_cast<uint4*>(&stage.w[warp()][r]) + lane();
                copy_async(to, from);
                copy_async(to + 32, from + 32);
                if (lane() < 8) copy_async(to + 64, from + 64);
            }
        }
        if (step * SUM_WARPS + piece / 16 < p.sum_tiles()) {
            int column = (step * PIECES + piece) * 8;
            const Bits16* from = p.x + min(column, p.k - 8);
#pragma unroll
            for (int i = 0; i < OWN_TOKENS; ++i) {
                if (sources[i] < 0) continue;
                Run& run = stage.x[piece / 16][first_token + i * TOKEN_STRIDE];
                copy_async(&run.pieces[Run::place(first_token, piece % 16)], from + (long long)sources[i] * p.k,
                           column < p.k);
            }
        }
        close_copy_group();
    }
};

// The order of a sum's terms is free, so a lane gives `mma` its own consecutive values of W, and the same ones of x.
__device__ inline void multiply_stage(Sums& sums, const Stage& stage) {
    unsigned codes[WARP_TILES][2][4], scales[WARP_TILES][2];
#pragma unroll
    for (int r = 0; r < WARP_TILES; ++r) {
        const Tile& tile = stage.w[warp()][r];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint4 words = tile.codes[half][lane()];
            codes[r][half][0] = words.x, codes[r][half][1] = words.y;
            codes[r][half][2] = words.z, codes[r][half][3] = words.w;
            scales[r][half] = decode_scales<DTYPE>(tile.scales[lane()], half);
        }
    }
    int token = lane() / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        unsigned w[WARP_TILES][2][4];
#pragma unroll
        for (int r = 0; r < WARP_TILES; ++r) {
            decode<DTYPE>(w[r][0], codes[r][0][i], scales[r][0], i / 2);
            decode<DTYPE>(w[r][1], codes[r][1][i], scales[r][1], i / 2);
        }
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; ++t) {
            uint4 x = stage.x[sum_warp()][8 * t + token].pieces[Run::place(token, lane() % 4 * 4 + i)];
#pragma unroll
            for (int r = 0; r < WARP_TILES; ++r) {
                mma<DTYPE>(sums[r][t], w[r][0][0], w[r][1][0], w[r][0][1], w[r][1][1], x.x, x.y);
                mma<DTYPE>(sums[r][t], w[r][0][2], w[r][1][2], w[r][0][3], w[r][1][3], x.z, x.w);
            }
        }
    }
}

__device__ inline void share_sums(PartialSums& partial, const Sums& sums) {
#pragma unroll
    for (int r = 0; r < WARP_TILES; ++r) {
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; ++t) {
            int token = 8 * t + lane() % 4 * 2, row = (row_warp() * WARP_TILES + r) * TILE_ROWS + lane() / 4;
#pragma unroll
            for (int i = 0; i < 4; ++i) partial[sum_warp()][token + i % 2][row + i / 2 * 8] = sums[r][t][i];
        }
    }
}

// Add the warps' sums, always in one order, and write four neighbours of y at a time.
template <typename Tokens>
__device__ inline void store(const Product& p, const Tokens& tokens, const PartialSums& partial) {
    int width = p.row_tiles() * TILE_ROWS;
    for (int at = 4 * threadIdx.x; at < TOKENS * ROWS; at += 4 * THREADS) {
        int token = at / ROWS, row = at % ROWS, column = blockIdx.x * ROWS + row, target = tokens.target(token);
        if (target < 0 || column >= width) continue;
        float y[4] = {}, factor = tokens.factor(target);
#pragma unroll
        for (int part = 0; part < SUM_WARPS; ++part) {
            float4 sums = *reinterpret_cast<const float4*>(&partial[part][token][row]);
            y[0] += sums.x, y[1] += sums.y, y[2] += sums.z, y[3] += sums.w;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            float bias = p.bias && column + i < p.n ? widen<DTYPE>(p.bias[column + i]) : 0.0f;
            y[i] = (y[i] * (p.outer_scale * GAIN) + bias) * factor;
        }
        uint2 pairs = {narrow_pair<DTYPE>(y[0], y[1]), narrow_pair<DTYPE>(y[2], y[3])};
        *reinterpret_cast<uint2*>(p.y + (long long)target * width + column) = pairs;
    }
}

// For each of the block's tokens, `tokens` gives its `source` row in x and its `target` row in y, both −1 if it is
// absent, and for a target its `factor`.
template <typename Tokens> __device__ inline void multiply(const Product& p, const Tokens& tokens) {
    Stage* stages = reinterpret_cast<Stage*>(shared_bytes());
    const Loader loader(p, tokens);
#pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) loader.start(stages[step], step);

    Sums sums = {};
    for (int step = 0, now = 0, before = STAGES - 1; step * SUM_WARPS < p.sum_tiles(); ++step) {
        await_copy_groups<STAGES - 2>();
        __syncthreads();  // all copies into this stage have landed, and no warp still reads the one before
        loader.start(stages[before], step + STAGES - 1);
        if (step * SUM_WARPS + sum_warp() < p.sum_tiles()) multiply_stage(sums, stages[now]);
        before = now, now = now == STAGES - 1 ? 0 : now + 1;
    }
    __syncthreads();

    PartialSums& partial = *reinterpret_cast<PartialSums*>(shared_bytes());
    share_sums(partial, sums);
    __syncthreads();
    store(p, tokens, partial);
}
