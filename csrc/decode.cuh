// Decodes a tile's bytes to code × block scale ÷ GAIN, which bf16 and fp16 both hold exactly.
#pragma once

#include "instructions.cuh"

// A tile is 16 rows of 128 values: their codes row by row, and then a word of scales for each lane of a warp.
// Lane 4g + q owns the values 32q to 32q + 31 of the rows g and g + 8. Its word has the former's two scales first.
constexpr int TILE_ROWS = 16, TILE_COLUMNS = 128, CODE_BYTES = 1024, TILE_BYTES = 1152;
constexpr float GAIN = 128;

// PTX that later GPUs can load may not hold the conversion instruction.
#if __CUDA_ARCH__ >= 1000 && !PORTABLE

// Decode the two e4m3 bytes of `word` that belong to a lane's first or second row, to the pair that `decode` takes.
template <Dtype D> __device__ inline unsigned decode_scales(unsigned word, int half) {
    unsigned bits = pick_bytes(word, 0, half ? 0x4342 : 0x4140) << 7;  // as fp16, scale × 2⁻⁸
    return multiply_pairs<Dtype::float16>(bits, 0x40004000);
}

// Decode eight codes to four pairs, times the first or second of `scales`.
template <Dtype D> __device__ inline void decode(unsigned (&pairs)[4], unsigned codes, unsigned scales, int block) {
    unsigned scale = pick_bytes(scales, 0, block ? 0x3232 : 0x1010);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        unsigned pair = multiply_pairs<Dtype::float16>(convert_codes(codes >> 8 * i), scale);
        if constexpr (D == Dtype::float16) {
            pairs[i] = pair;
        } else {
            pairs[i] = narrow_pair<D>(widen<Dtype::float16>(pair), widen<Dtype::float16>(pair >> 16));
        }
    }
}

#else

// A narrow float's bits, with its exponent at the bottom of a wider one's, are its value times a power of two,
// subnormals included. For codes that is 2⁻¹²⁶ in bf16 and 2⁻¹⁴ in fp16. The scales make up for all of it except a
// factor of GAIN, which would overflow them.
template <Dtype D> __device__ inline unsigned decode_scales(unsigned word, int half) {
    unsigned bytes = pick_bytes(word, 0, half ? 0x4342 : 0x4140);
    if constexpr (D == Dtype::float16) {
        return multiply_pairs<D>(bytes << 7, 0x78007800);  // 2⁻⁸ × 2¹⁵
    } else {
        return multiply_pairs<D>(multiply_pairs<D>(bytes << 4, 0x7B807B80), 0x7B007B00);  // 2⁻¹²⁰ × 2¹²⁰ × 2¹¹⁹
    }
}

template <Dtype D> __device__ inline void decode(unsigned (&pairs)[4], unsigned codes, unsigned scales, int block) {
    unsigned scale = pick_bytes(scales, 0, block ? 0x3232 : 0x1010);
    unsigned even = codes & 0x0F0F0F0F, odd = codes >> 4 & 0x0F0F0F0F;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        unsigned two = pick_bytes(even, odd, 0x8480 + 0x0101 * i);  // a code at the bottom of each half
        // One copy of each code puts its magnitude in place, and another its sign. In bf16 they do not overlap.
        unsigned bits = D == Dtype::float16 ? (two << 9 | two << 12) & 0x8E008E00 : two * 0x1040 & 0x81C081C0;
        pairs[i] = multiply_pairs<D>(bits, scale);
    }
}

#endif

// How many outer scales a matrix has. The launcher defines 2 if the two halves of its rows have one each.
#ifndef OUTER_SCALES
#define OUTER_SCALES 1
#endif
