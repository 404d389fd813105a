// What CUDA source needs in order to be compiled by g++ and run by simulated_device.cpp.
// It includes nothing, since <math.h> takes longer to compile than most kernels.
#define __global__
#define __device__
#define __shared__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __expf __builtin_expf

struct uint3 { unsigned x, y, z; };
static const unsigned warpSize = 32;

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char dynamic_shared_mem[];
void __syncthreads();
void __syncwarp();
// `meets` says whether the kernel's threads ever wait for each other.
void run_grid(void (*thread)(), bool meets, unsigned blocks, unsigned threads, unsigned shared_bytes);
// What all lanes of the warp have offered, until the next __syncwarp.
const void* const* offer(const void* own);
void execute(const char* instruction, void* const* operands);
}

static uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
template <class A, class B> static A min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> static A max(A a, B b) { return b > a || a != a ? b : a; }
static float abs(float x) { return __builtin_fabsf(x); }
static float exp(float x) { return __builtin_expf(x); }
static float log(float x) { return __builtin_logf(x); }
static float tanh(float x) { return __builtin_tanhf(x); }
static float erf(float x) { return __builtin_erff(x); }
static float sqrt(float x) { return __builtin_sqrtf(x); }
static float rsqrt(float x) { return 1 / sqrt(x); }
static float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static float __fdividef(float a, float b) { return a / b; }
static unsigned long __cvta_generic_to_shared(const void* at) { return (unsigned char*)at - dynamic_shared_mem; }

template <class T> static T __shfl_xor_sync(unsigned, T value, unsigned mask) {
    T other = *(T*)offer(&value)[threadIdx.x % 32 ^ mask];
    return __syncwarp(), other;
}

static bool __any_sync(unsigned, bool value) {
    bool any = false;
    auto all = offer(&value);
    for (int lane = 0; lane < 32; lane++) any |= *(bool*)all[lane];
    return __syncwarp(), any;
}

template <class... Operands> static void ptx(const char* instruction, Operands&&... operands) {
    void* const addresses[] = {(void*)&operands..., nullptr};
    execute(instruction, addresses);
}

template <class... Parameters> static void call(void (*kernel)(Parameters...), const unsigned long long* given) {
    struct Call { Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); } };
    Call{kernel, (Parameters)*given++...};
}

template <class... Parameters> constexpr int count(void (*)(Parameters...)) { return sizeof...(Parameters); }
