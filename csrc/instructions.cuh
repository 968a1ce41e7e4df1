// All inline PTX. The tests put plain C++ in this file's place, and so run the other files on a CPU.
#pragma once

#include "dtype.cuh"

// The block's dynamic shared memory.
__device__ inline unsigned char* shared_bytes() {
    extern __shared__ __align__(128) unsigned char bytes[];
    return bytes;
}

// A place in shared memory. Given pointers, the compiler would work out each one's address again at every step.
using Address = unsigned;
__device__ inline Address address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

// Return the value in a way that the compiler cannot recompute, so that it has to keep it in a register.
__device__ inline unsigned kept(unsigned value) { return __shfl_sync(0xFFFFFFFF, value, threadIdx.x % 32); }

__device__ inline unsigned load_word(Address from) {
    unsigned out;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(out) : "r"(from) : "memory");
    return out;
}

__device__ inline void load_words(unsigned (&out)[4], Address from) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(from)
                 : "memory");
}

// Start a copy of 16 bytes. Unless `real`, it reads nothing and writes zeros.
__device__ inline void copy_async(Address to, const uint4* from, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

__device__ inline void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all of this thread's groups but the newest PENDING.
template <int PENDING> __device__ inline void await_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A cluster is a few blocks that run together and can read each other's shared memory. It needs sm_90 or later.
#define CLUSTER(blocks) __cluster_dims__(1, blocks, 1)

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the cluster's block of this rank.
__device__ inline const void* in_block(int rank, const void* shared) {
    const void* out;
    asm("mapa.u64 %0, %1, %2;" : "=l"(out) : "l"(shared), "r"(rank));
    return out;
}

// Each nibble of `choice` picks one of the eight bytes. With 8 added, it picks that byte's top bit eight times.
__device__ inline unsigned pick_bytes(unsigned low, unsigned high, unsigned choice) {
    unsigned out;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(choice));
    return out;
}

// A *pair* is two 16-bit floats in a word, the first in the low half. Subnormals are kept.
template <Dtype D> __device__ inline unsigned multiply_pairs(unsigned a, unsigned b) {
    unsigned out;
    if constexpr (D == Dtype::float16) {
        asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
    } else {  // sm_80 has no mul.bf16x2
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(0x80008000));
    }
    return out;
}

template <Dtype D> __device__ inline unsigned narrow_pair(float first, float second) {
    unsigned out;
    if constexpr (D == Dtype::float16) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(second), "f"(first));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(second), "f"(first));
    }
    return out;
}

template <Dtype D> __device__ inline float widen(unsigned short value) {
    float out = __uint_as_float(unsigned(value) << 16);
    if constexpr (D == Dtype::float16) asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(value));
    return out;
}

// Convert the two codes in the low byte to an fp16 pair. The instruction exists only from sm_100a on.
__device__ inline unsigned convert_codes(unsigned byte) {
    unsigned out;
    asm("{ .reg .b8 codes; cvt.u8.u32 codes, %1; cvt.rn.f16x2.e2m1x2 %0, codes; }" : "=r"(out) : "r"(byte));
    return out;
}

// A warp's sums [16, 8] += a [16, 16] · b [8, 16]ᵀ. Lane 4g + q holds row g and g + 8 of a (in a0, a2 and in a1, a3),
// row g of b, and of the sums [g, 2q], [g, 2q + 1], [g + 8, 2q] and [g + 8, 2q + 1].
template <Dtype D>
__device__ inline void mma(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                           unsigned b1) {
#define MMA(type)                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                  \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
    if constexpr (D == Dtype::float16) {
        MMA("f16");
    } else {
        MMA("bf16");
    }
#undef MMA
}
