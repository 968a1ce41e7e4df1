// out [matrices, n, k] in DTYPE = code × block scale, times the row's outer scale if there are any.
//
// A block takes TILES neighbouring tiles along K, and a thread eight values of each. k is a multiple of 8.
#include "decode.cuh"

extern "C" __global__ void __launch_bounds__(256)
    expand(const unsigned char* __restrict__ w, const float* outer_scales, void* __restrict__ out, int n, int k) {
    int row_tiles = (n + TILE_ROWS - 1) / TILE_ROWS, sum_tiles = (k + TILE_COLUMNS - 1) / TILE_COLUMNS;
    int matrix = blockIdx.x / row_tiles, row = blockIdx.x % row_tiles * TILE_ROWS + threadIdx.x / 16;
    int half = threadIdx.x / 128, lane = threadIdx.x % 128 / 4, block = threadIdx.x % 4 / 2;
    int outer = OUTER_SCALES == 1 ? matrix : 2 * matrix + (row >= n / 2);
    float factor = outer_scales ? outer_scales[outer] * GAIN : GAIN;

    unsigned codes[TILES], scales[TILES];
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
        long long tile = (long long)blockIdx.x * sum_tiles + min(int(blockIdx.y) * TILES + i, sum_tiles - 1);
        const unsigned* words = reinterpret_cast<const unsigned*>(w + tile * TILE_BYTES);
        codes[i] = words[threadIdx.x], scales[i] = words[CODE_BYTES / 4 + lane];
    }
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
        int column = (blockIdx.y * TILES + i) * TILE_COLUMNS + threadIdx.x % 16 * 8;
        if (row >= n || column >= k) continue;
        unsigned pairs[4];
        decode<Dtype::bfloat16>(pairs, codes[i], decode_scales<Dtype::bfloat16>(scales[i], half), block);
        float v[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) v[j] = widen<Dtype::bfloat16>(pairs[j / 2] >> j % 2 * 16) * factor;

        long long at = (((long long)matrix * n + row) * k + column) / 8;
        if constexpr (DTYPE == Dtype::float32) {
            static_cast<float4*>(out)[2 * at] = {v[0], v[1], v[2], v[3]};
            static_cast<float4*>(out)[2 * at + 1] = {v[4], v[5], v[6], v[7]};
        } else {
            static_cast<uint4*>(out)[at] = {narrow_pair<DTYPE>(v[0], v[1]), narrow_pair<DTYPE>(v[2], v[3]),
                                            narrow_pair<DTYPE>(v[4], v[5]), narrow_pair<DTYPE>(v[6], v[7])};
        }
    }
}
