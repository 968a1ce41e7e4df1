// CUDA's threads as coroutines. Each warp runs alone up to the block's next barrier, and each block up to its cluster's:
// the worst order for a race.
#pragma once

#include "standard.h"

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#ifndef SUM_BLOCKS
#define SUM_BLOCKS 1
#endif

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
using std::max, std::min;

struct Copy { void* to; unsigned char bytes[16]; int group; };

struct Thread {
    static constexpr int STACK_BYTES = 1 << 16;
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    enum State { running, at_barrier, at_cluster_barrier, done } state;
    std::deque<Copy> copies;
    int groups, exchanges;
};

static struct Block {
    std::vector<Thread> threads;
    std::vector<unsigned char> shared;
} cluster[SUM_BLOCKS];
static ucontext_t scheduler;
static std::function<void()> body;
static const char* failure;

inline void require(bool condition, const char* otherwise) { if (!condition) failure = otherwise; }
inline Block& block() { return cluster[blockIdx.y % SUM_BLOCKS]; }
inline Thread& self() { return block().threads[threadIdx.x]; }
inline void pause_thread() { swapcontext(&self().context, &scheduler); }
inline void __syncthreads() { self().state = Thread::at_barrier, pause_thread(); }

// Two sets take turns, since the first lane goes on to the next exchange before the last has read this one.
template <typename T> inline const T* of_all_lanes(const T& own) {
    static T sets[2][32];
    T* set = sets[self().exchanges++ % 2];
    set[threadIdx.x % 32] = own;
    pause_thread();
    return set;
}

inline unsigned __reduce_or_sync(unsigned, unsigned bits) {
    const unsigned* lanes = of_all_lanes(bits);
    for (int lane = 0; lane < 32; ++lane) bits |= lanes[lane];
    return bits;
}
inline unsigned __ballot_sync(unsigned mask, bool bit) { return __reduce_or_sync(mask, unsigned(bit) << threadIdx.x % 32); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline void run_warp(int warp) {
    for (bool any = true; std::exchange(any, false);) {
        for (threadIdx.x = 32 * warp; threadIdx.x < 32u * warp + 32; ++threadIdx.x) {
            if (self().state == Thread::running) any = true, swapcontext(&scheduler, &self().context);
        }
    }
}

inline void start_block() {
    for (Thread& thread : block().threads) {
        getcontext(&thread.context);
        thread.context.uc_stack = {thread.stack.get(), 0, Thread::STACK_BYTES};
        thread.context.uc_link = &scheduler;
        makecontext(&thread.context, [] { body(), self().state = Thread::done; }, 0);
        thread.groups = thread.exchanges = 0;
    }
}

// Run up to the cluster's next barrier, or to the end. Returns which it was.
inline Thread::State run_block() {
    std::vector<Thread>& threads = block().threads;
    int warps = threads.size() / 32;
    do {
        for (Thread& thread : threads) thread.state = Thread::running;
        for (int i = 0; i < warps; ++i) run_warp(blockIdx.x % 2 ? warps - 1 - i : i);
        for (Thread& thread : threads) require(thread.state == threads[0].state, "some threads missed a barrier");
    } while (threads[0].state == Thread::at_barrier && !failure);
    if (threads[0].state == Thread::done) {
        for (Thread& thread : threads) require(thread.copies.empty(), "a copy was never awaited");
        std::ranges::fill(block().shared, 0xFF);
    }
    return threads[0].state;
}

inline void run_cluster(unsigned first) {
    for (blockIdx.y = first; blockIdx.y < first + SUM_BLOCKS; ++blockIdx.y) start_block();
    for (int done = 0; !done && !failure;) {
        for (blockIdx.y = first; blockIdx.y < first + SUM_BLOCKS; ++blockIdx.y) done += run_block() == Thread::done;
        require(done == 0 || done == SUM_BLOCKS, "some blocks missed their cluster's barrier");
    }
}

// Returns what went wrong, or null.
template <typename... Args>
const char* run_grid(void (*kernel)(Args...), int width, int height, int threads, int shared, const intptr_t* args) {
    failure = nullptr, gridDim = {unsigned(width), unsigned(height)};
    require(height % SUM_BLOCKS == 0, "the grid is not whole clusters");
    for (Block& each : cluster) each = {std::vector<Thread>(threads), std::vector<unsigned char>(shared, 0xFF)};
    body = [&] { [&]<size_t... I>(std::index_sequence<I...>) { kernel((Args)args[I]...); }(std::index_sequence_for<Args...>()); };
    for (unsigned first = 0; first < gridDim.y; first += SUM_BLOCKS) {
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_cluster(first);
    }
    return failure;
}
