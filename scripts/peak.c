// Prints the GFLOP/s of every core doing nothing but AVX-512 BF16 dot products in registers: the hardware's limit.
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>

enum { SUMS = 24, ROUNDS = 10000000 };

int main(void) {
    double best = 0;
    for (int attempt = 0; attempt < 5; attempt++) {
        double start = omp_get_wtime();
#pragma omp parallel
        {
            __m512 sums[SUMS] = {0};
            __m512bh pairs = (__m512bh)_mm512_set1_epi32(0x3c233c87);
            for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 24
                for (int i = 0; i < SUMS; i++) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(pairs));
            }
        }
        double rate = 64.0 * SUMS * ROUNDS * omp_get_max_threads() / (omp_get_wtime() - start) / 1e9;
        best = rate > best ? rate : best;
    }
    printf("%.0f\n", best);
}
