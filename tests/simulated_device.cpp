// Runs a kernel's threads as coroutines, and the PTX instructions in it as NVIDIA's manual describes them.
//
// A warp runs as far as it can before the next one starts, shared memory starts as NaN, and a copy into it lands only
// when it is waited for. So a missing barrier or wait spoils the result.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "simulated_device.h"

#define EXPECT(condition) \
    if (!(condition)) fprintf(stderr, "simulated device: %s: expected %s\n", __func__, #condition), abort()

enum Waiting { FOR_WARP, FOR_BLOCK, DONE };
struct Copy { void* to; const void* from; };

struct Thread {
    void* resume[5];
    Waiting waiting;
    std::vector<Copy> copies;
    char stack[1 << 17];
};

uint3 threadIdx, blockIdx, blockDim, gridDim;
alignas(128) unsigned char dynamic_shared_mem[227 << 10];
static Thread* threads[1024];
static void* scheduler[5];
static void (*kernel)();
static unsigned shared_bytes;

__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) static void wait(Waiting why) {
    threads[threadIdx.x]->waiting = why;
    if (!__builtin_setjmp(threads[threadIdx.x]->resume)) jump(scheduler);
}

void __syncthreads() { wait(FOR_BLOCK); }
void __syncwarp() { wait(FOR_WARP); }

const void* const* offer(const void* own) {
    static const void* offered[32];
    offered[threadIdx.x % 32] = own;
    return __syncwarp(), offered;
}

__attribute__((noinline)) static Waiting proceed(unsigned index) {
    threadIdx.x = index;
    if (!__builtin_setjmp(scheduler)) {
        if (threads[index]) jump(threads[index]->resume);
        static ucontext_t start;
        getcontext(&start);
        start.uc_stack = {(threads[index] = new Thread)->stack, 0, sizeof(Thread::stack)};
        makecontext(&start, [] { while (true) kernel(), wait(DONE); }, 0);
        setcontext(&start);
    }
    return threads[threadIdx.x]->waiting;
}

// Up to the block's next barrier, which all of its threads must reach.
static Waiting run_warp(unsigned first) {
    while (true) {
        Waiting waiting = proceed(first);
        for (unsigned lane = 1; lane < 32; lane++) EXPECT(proceed(first + lane) == waiting);
        if (waiting != FOR_WARP) return waiting;
    }
}

void run_grid(void (*thread)(), bool meets, unsigned blocks, unsigned count, unsigned bytes) {
    EXPECT(count <= 1024 && bytes < sizeof dynamic_shared_mem);
    kernel = thread, shared_bytes = bytes, gridDim = {blocks, 1, 1}, blockDim = {count, 1, 1};
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
        memset(dynamic_shared_mem, 0xff, bytes + 1);
        for (threadIdx.x = 0; !meets && threadIdx.x < count; threadIdx.x++) thread();
        for (Waiting waiting = FOR_BLOCK; meets && waiting != DONE;) {
            waiting = run_warp(0);
            for (unsigned first = 32; first < count; first += 32) EXPECT(run_warp(first) == waiting);
        }
        EXPECT(dynamic_shared_mem[bytes] == 0xff);
    }
}

static unsigned short* vector_at(unsigned address) {
    EXPECT(address % 16 == 0 && address + 16 <= shared_bytes);
    return (unsigned short*)(dynamic_shared_mem + address);
}

static float widen(unsigned short half) {
    unsigned bits = half << 16;
    return (float&)bits;
}

static unsigned narrow(float value) {
    unsigned bits = (unsigned&)value;
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> static T& operand(const void* operands, int index) { return *((T* const*)operands)[index]; }

// Float `index` of this lane's part of a product of depth 16.
template <class Left, class Right> static float dot(int index, Left left, Right right) {
    int lane = threadIdx.x % 32, row = lane / 4 + index / 2 % 2 * 8, column = index / 4 * 8 + lane % 4 * 2 + index % 2;
    float sum = 0;
    for (int k = 0; k < 16; k++) sum += widen(left(k, row)) * widen(right(k, column));
    return sum;
}

// A warp's 16 rows, which start at operand `first`.
static auto in_registers(const void* const* lanes, int first) {
    return [=](int k, int row) { return operand<unsigned>(lanes[row % 8 * 4 + k % 8 / 2], first + k / 8 * 2 + row / 8) >> 16 * (k % 2); };
}

// From row or column `first` on.
static auto in_shared_memory(unsigned long long descriptor, bool turned, int first) {
    unsigned start = descriptor & 0x3fff, down = descriptor >> 16 & 0x3fff, across = descriptor >> 32 & 0x3fff;
    return [=](int k, int at) {
        at += first;
        return vector_at(16 * (start + k / 8 * down + at / 8 * across + (turned ? k : at) % 8))[(turned ? at : k) % 8];
    };
}

static void load_matrices(bool turned, void* const* own) {
    auto lanes = offer(own);
    auto at = [&](int matrix, int row, int col) { return vector_at(operand<unsigned>(lanes[8 * matrix + row], 2))[col]; };
    int row = threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
    for (int matrix = 0; matrix < 2; matrix++)
        operand<unsigned>(own, matrix) = turned ? at(matrix, col, row) | at(matrix, col + 1, row) << 16
                                                : at(matrix, row, col) | at(matrix, row, col + 1) << 16;
    __syncwarp();
}

static void multiply_by_warp(void* const* own) {
    auto lanes = offer(own);
    auto right = [&](int k, int column) { return operand<unsigned>(lanes[4 * column + k % 8 / 2], 8 + k / 8) >> 16 * (k % 2); };
    for (int index = 0; index < 4; index++) operand<float>(own, index) = operand<float>(own, 10 + index) + dot(index, in_registers(lanes, 4), right);
    __syncwarp();
}

static void multiply_by_warpgroup(const char* text, void* const* own) {
    int sums = atoi(strstr(text, "m64n") + 4) / 2, length = strlen(text);
    bool left_is_shared = !strstr(text, "}, {"), turned = text[length - 2] == '1';
    bool add = text[length - (left_is_shared ? 14 : 11)] == '1';
    auto descriptor = [=](int index) { return operand<unsigned long long>(own, sums + index); };
    auto multiply = [=](auto left, auto right) {
        for (int index = 0; index < sums; index++) operand<float>(own, index) = (add ? operand<float>(own, index) : 0) + dot(index, left, right);
    };
    auto lanes = offer(own);
    if (left_is_shared) multiply(in_shared_memory(descriptor(0), false, threadIdx.x % 128 / 32 * 16), in_shared_memory(descriptor(1), turned, 0));
    else multiply(in_registers(lanes, sums), in_shared_memory(descriptor(4), turned, 0));
    __syncwarp();
}

void execute(const char* text, void* const* own) {
    auto is = [=](const char* start) { return strncmp(text, start, strlen(start)) == 0; };
    Thread* thread = threads[threadIdx.x];
    if (is("cvt.rn.bf16x2.f32")) {
        operand<unsigned>(own, 0) = narrow(operand<float>(own, 1)) << 16 | narrow(operand<float>(own, 2));
    } else if (is("ex2.")) {
        operand<float>(own, 0) = __builtin_exp2f(operand<float>(own, 1));
    } else if (is("ld.global.f32")) {
        operand<float>(own, 0) = *operand<float*>(own, 1);
    } else if (is("st.global.f32")) {
        *operand<float*>(own, 0) = operand<float>(own, 1);
    } else if (is("cp.async.cg")) {
        EXPECT(operand<size_t>(own, 1) % 16 == 0);
        thread->copies.push_back({memset(vector_at(operand<unsigned>(own, 0)), 0xff, 16), operand<void*>(own, 1)});
    } else if (is("cp.async.wait_all")) {
        for (Copy copy : thread->copies) memcpy(copy.to, copy.from, 16);
        thread->copies.clear();
    } else if (is("ldmatrix.sync.aligned.m8n8.x2")) {
        load_matrices(strstr(text, ".trans"), own);
    } else if (is("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")) {
        multiply_by_warp(own);
    } else if (is("wgmma.mma_async")) {
        multiply_by_warpgroup(text, own);
    } else {
        EXPECT(is("wgmma.fence") || is("wgmma.commit_group") || is("wgmma.wait_group") || is("fence.proxy.async"));
    }
}
