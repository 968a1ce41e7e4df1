// CUDA's threads as coroutines. Each warp runs alone up to the block's next barrier, the worst order for a race.
#pragma once

#include "standard.h"

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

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
    enum { running, at_barrier, done } state;
    std::deque<Copy> copies;
    int groups, exchanges;
};

static struct {
    ucontext_t scheduler;
    std::vector<Thread> threads;
    std::vector<unsigned char> shared;
    std::function<void()> kernel;
} block;
static const char* failure;

inline void require(bool condition, const char* otherwise) { if (!condition) failure = otherwise; }
inline Thread& self() { return block.threads[threadIdx.x]; }
inline void pause_thread() { swapcontext(&self().context, &block.scheduler); }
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
            if (self().state == Thread::running) any = true, swapcontext(&block.scheduler, &self().context);
        }
    }
}

inline void run_block() {
    std::ranges::fill(block.shared, 0xFF);
    for (Thread& thread : block.threads) {
        getcontext(&thread.context);
        thread.context.uc_stack = {thread.stack.get(), 0, Thread::STACK_BYTES};
        thread.context.uc_link = &block.scheduler;
        makecontext(&thread.context, [] { block.kernel(), self().state = Thread::done; }, 0);
        thread.state = Thread::running, thread.groups = thread.exchanges = 0;
    }
    int count = block.threads.size();
    for (int waiting = count; waiting;) {
        for (int i = 0; i < count / 32; ++i) run_warp(blockIdx.x % 2 ? count / 32 - 1 - i : i);
        waiting = 0;
        for (Thread& thread : block.threads) {
            if (thread.state == Thread::at_barrier) ++waiting, thread.state = Thread::running;
        }
        require(waiting == 0 || waiting == count, "some threads missed a barrier");
    }
    for (Thread& thread : block.threads) require(thread.copies.empty(), "a copy was never awaited");
}

// Returns what went wrong, or null.
template <typename... Args>
const char* run_grid(void (*kernel)(Args...), int width, int height, int threads, int shared, const intptr_t* args) {
    failure = nullptr, gridDim = {unsigned(width), unsigned(height)};
    block.threads = std::vector<Thread>(threads), block.shared = std::vector<unsigned char>(shared);
    block.kernel = [&] { [&]<size_t... I>(std::index_sequence<I...>) { kernel((Args)args[I]...); }(std::index_sequence_for<Args...>()); };
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
    }
    return failure;
}
