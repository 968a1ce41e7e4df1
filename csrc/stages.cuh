// A block's shape, and how its operands reach shared memory.
//
// The launcher defines TOKEN_TILES, ROW_TILES, ROW_WARPS, SUM_WARPS, STAGES and SUM_BLOCKS. The warps split the block's
// tiles of rows ROW_WARPS ways, and K SUM_WARPS ways. A stage holds one step, which is SUM_WARPS tiles along K. The
// SUM_BLOCKS blocks of a cluster have the same rows, and take the steps in turn.
#pragma once

#include "decode.cuh"

constexpr int WARPS = ROW_WARPS * SUM_WARPS, THREADS = 32 * WARPS;
constexpr int TOKENS = 8 * TOKEN_TILES, ROWS = ROW_TILES * TILE_ROWS;
// The first FULL_WARPS row warps own WARP_TILES tiles of rows each, and the others one fewer.
constexpr int WARP_TILES = (ROW_TILES + ROW_WARPS - 1) / ROW_WARPS;
constexpr int FULL_WARPS = ROW_TILES - ROW_WARPS * (WARP_TILES - 1);

constexpr int TILE_STRIDE = SUM_WARPS * SUM_BLOCKS;  // along K, from one of a block's steps to its next

constexpr unsigned ALL_LANES = 0xFFFFFFFF;

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int row_warp() { return warp() / SUM_WARPS; }
__device__ inline int sum_warp() { return warp() % SUM_WARPS; }
__device__ inline int sum_block() { return blockIdx.y % SUM_BLOCKS; }
__device__ inline int first_tile() { return row_warp() * (WARP_TILES - 1) + min(row_warp(), FULL_WARPS); }
__device__ inline bool full_warp() { return FULL_WARPS == ROW_WARPS || row_warp() < FULL_WARPS; }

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
    Tile w[SUM_WARPS][ROW_TILES];
};

__device__ inline Stage& first_stage() { return *reinterpret_cast<Stage*>(shared_bytes()); }

// x is [·, k] with k a multiple of 8, W [n, k] in tiles, the bias [n] or null, and y [·, n rounded up to whole tiles].
struct Product {
    const Bits16* x;
    const Tile* w;
    const float* outer_scale;
    const Bits16* bias;
    Bits16* y;
    int n, k;

    __device__ int row_tiles() const { return (n + TILE_ROWS - 1) / TILE_ROWS; }
    __device__ int sum_tiles() const { return (k + TILE_COLUMNS - 1) / TILE_COLUMNS; }
};

// One thread's copies: one piece of each of a few tokens, and its lane's part of its warp's tiles. Whatever lies past
// an edge comes as zeros, so that a step has no branch.
class Loader {
    static constexpr int TILE_PIECES = TILE_BYTES / 16, STEP_PIECES = 16 * SUM_WARPS;
    static constexpr int TOKEN_STRIDE = THREADS / STEP_PIECES, OWN_TOKENS = (TOKENS + TOKEN_STRIDE - 1) / TOKEN_STRIDE;

    const uint4 *x, *w;
    Address x_place, w_place;
    int x_rows[OWN_TOKENS], w_row;  // in pieces from the first, so that evenly spaced rows take no registers
    int real_tokens, real_tiles, pieces_left, tiles_left;
    const int first_token = threadIdx.x / STEP_PIECES;

public:
    template <typename Tokens> __device__ Loader(const Product& p, const Tokens& tokens) {
        int piece = threadIdx.x % STEP_PIECES, tile = blockIdx.x * ROW_TILES + first_tile();
        int first_piece = sum_block() * STEP_PIECES + piece, sum_tile = sum_block() * SUM_WARPS + sum_warp();
        x = reinterpret_cast<const uint4*>(p.x) + (long long)tokens.source(first_token) * (p.k / 8) + first_piece;
        const Run* runs = first_stage().x[piece / 16];
        x_place = kept(address_of(&runs[first_token].pieces[Run::place(first_token, piece % 16)]));
        real_tokens = kept((tokens.count - first_token + TOKEN_STRIDE - 1) / TOKEN_STRIDE);
        pieces_left = p.k / 8 - first_piece;
#pragma unroll
        for (int i = 0; i < OWN_TOKENS; ++i) {
            x_rows[i] = (tokens.source(first_token + i * TOKEN_STRIDE) - tokens.source(first_token)) * (p.k / 8);
        }
        w = reinterpret_cast<const uint4*>(p.w + (long long)tile * p.sum_tiles() + sum_tile) + lane();
        w_place = kept(address_of(&first_stage().w[sum_warp()][first_tile()].codes[0][lane()]));
        w_row = p.sum_tiles() * TILE_PIECES;
        real_tiles = kept(p.row_tiles() - tile), tiles_left = p.sum_tiles() - sum_tile;
    }

    // Start the next step's copies, into the stage that lies `stage` bytes after the first.
    template <int TILES> __device__ void start(unsigned stage) {
        int tiles = tiles_left > 0 ? real_tiles : 0, tokens = pieces_left > 0 ? real_tokens : 0;
#pragma unroll
        for (int r = 0; r < TILES; ++r) {
            Address to = w_place + stage + r * TILE_BYTES;
            copy_async(to, w + r * w_row, r < tiles);
            copy_async(to + 512, w + r * w_row + 32, r < tiles);
            if (lane() < 8) copy_async(to + CODE_BYTES, w + r * w_row + 64, r < tiles);
        }
#pragma unroll
        for (int i = 0; i < OWN_TOKENS; ++i) {
            if ((i + 1) * TOKEN_STRIDE > TOKENS && first_token + i * TOKEN_STRIDE >= TOKENS) continue;
            copy_async(x_place + stage + i * TOKEN_STRIDE * sizeof(Run), x + x_rows[i], i < tokens);
        }
        close_copy_group();
        w += TILE_STRIDE * TILE_PIECES, tiles_left -= TILE_STRIDE;
        x += STEP_PIECES * SUM_BLOCKS, pieces_left -= STEP_PIECES * SUM_BLOCKS;
    }
};
