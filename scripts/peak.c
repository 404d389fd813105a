// Prints the GFLOP/s of every core doing nothing but multiply in registers: the hardware's limit.
// It is that of AVX-512 BF16 if compiled for it, and otherwise that of float32 in AVX2.
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>

#ifdef __AVX512BF16__
#define MULTIPLY "vdpbf16ps"
typedef __m512 Vector;
enum { SUMS = 24, FLOPS = 64, ROUNDS = 10000000 };
#else
#define MULTIPLY "vfmadd231ps"
typedef __m256 Vector;
enum { SUMS = 12, FLOPS = 16, ROUNDS = 20000000 };
#endif

int main(void) {
    double best = 0;
    for (int attempt = 0; attempt < 5; attempt++) {
        double start = omp_get_wtime();
#pragma omp parallel
        {
            Vector sums[SUMS] = {0}, factor = (Vector){0} + 0.00996316f;
            for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 24
                for (int i = 0; i < SUMS; i++) asm volatile(MULTIPLY " %1, %1, %0" : "+v"(sums[i]) : "v"(factor));
            }
        }
        double rate = 1.0 * FLOPS * SUMS * ROUNDS * omp_get_max_threads() / (omp_get_wtime() - start) / 1e9;
        best = rate > best ? rate : best;
    }
    printf("%.0f\n", best);
}
