// csrc/instructions.cuh in plain C++, by the PTX manual's definitions.
#pragma once

#include "dtype.cuh"
#include "threads.h"

inline unsigned char* shared_bytes() { return block().shared.data(); }

using Address = unsigned;
inline Address address_of(const void* shared) { return (const unsigned char*)shared - shared_bytes(); }
inline unsigned kept(unsigned value) { return value; }

inline void* checked(Address at, unsigned bytes) {
    bool valid = at % bytes == 0 && at < block().shared.size();
    require(valid, "an address is not aligned, or outside shared memory");
    return shared_bytes() + (valid ? at : 0);
}

inline unsigned load_word(Address from) { return *(unsigned*)checked(from, 4); }
inline void load_words(unsigned (&out)[4], Address from) { memcpy(out, checked(from, 16), 16); }

#define CLUSTER(blocks)
inline void sync_cluster() { self().state = Thread::at_cluster_barrier, pause_thread(); }
inline const void* in_block(int rank, const void* shared) { return cluster[rank].shared.data() + address_of(shared); }

// A copy spoils its target when it starts and lands as late as it may, so that a missing wait or barrier shows.
inline void copy_async(Address to, const uint4* from, bool real) {
    require(uintptr_t(from) % 16 == 0, "a copy is not aligned");
    Copy copy{checked(to, 16), {}, self().groups};
    if (real) memcpy(copy.bytes, from, 16);
    memset(copy.to, 0xFF, 16);
    self().copies.push_back(copy);
}

inline void close_copy_group() { ++self().groups; }

template <int PENDING> inline void await_copy_groups() {
    auto& copies = self().copies;
    for (; !copies.empty() && copies.front().group < self().groups - PENDING; copies.pop_front()) {
        memcpy(copies.front().to, copies.front().bytes, 16);
    }
}

inline unsigned pick_bytes(unsigned low, unsigned high, unsigned choice) {
    unsigned out = 0;
    for (int i = 0; i < 4; ++i, choice >>= 4) {
        unsigned byte = (uint64_t(high) << 32 | low) >> 8 * (choice & 7) & 0xFF;
        out |= (choice & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
    return out;
}

template <Dtype D> inline float widen(unsigned short value) {
    if (D != Dtype::float16) return std::bit_cast<float>(unsigned(value) << 16);
    int exponent = value >> 10 & 31, fraction = value & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                : std::ldexp(float(exponent ? fraction + 1024 : fraction), std::max(exponent, 1) - 25);
    return value >> 15 ? -size : size;
}

template <Dtype D> inline unsigned narrow(float value) {
    unsigned bits = std::bit_cast<unsigned>(value);
    if (value != value) return 0x7FFF;
    if (D != Dtype::float16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    int exponent = std::max(int(bits >> 23 & 255) - 127, -14);
    float steps = exponent > 15 ? 0 : std::nearbyint(std::ldexp(std::fabs(value), 10 - exponent));
    return (bits >> 16 & 0x8000) | (exponent > 15 ? 0x7C00 : ((exponent + 14) << 10) + int(steps));
}

template <Dtype D> inline unsigned narrow_pair(float first, float second) {
    return narrow<D>(first) | narrow<D>(second) << 16;
}

template <Dtype D> inline unsigned multiply_pairs(unsigned a, unsigned b) {
    return narrow_pair<D>(widen<D>(a) * widen<D>(b), widen<D>(a >> 16) * widen<D>(b >> 16));
}

inline unsigned convert_codes(unsigned byte) {
    const float values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6};
    return narrow_pair<Dtype::float16>(values[byte & 15], values[byte >> 4 & 15]);
}

template <Dtype D>
inline void mma(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    std::array<float, 12> own;
    const unsigned pairs[] = {a0, a2, a1, a3, b0, b1};  // four values each of row g and g + 8 of a, and row g of b
    for (int i = 0; i < 12; ++i) own[i] = widen<D>(pairs[i / 2] >> i % 2 * 16);
    auto lanes = of_all_lanes(own);
    int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    for (int i = 0; i < 4; ++i) {
        double sum = sums[i];
        for (int k = 0; k < 16; ++k) {
            sum += double(lanes[4 * g + k / 4][i / 2 * 4 + k % 4]) * lanes[4 * (2 * q + i % 2) + k / 4][8 + k % 4];
        }
        sums[i] = sum;
    }
}
