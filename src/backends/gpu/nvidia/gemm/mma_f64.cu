// mma.sync in f64. On an A100 or H100 that is as fast as plain f32, so it also serves f32, with
// one rounding in place of k and no limit on the operands' range.

#include "backends/gpu/nvidia/gemm/mma_gemm.cuh"
#include "backends/gpu/nvidia/gemm/probe.cuh"

namespace gemmate::gpu {
namespace {

/// 16 x 8 sums and 4 of k. Hopper needs the larger shape for its full rate.
__device__ __forceinline__ void mma_f64(double* c, double upper, double lower, double right) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(upper), "d"(lower), "d"(right));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(c[2 * half]), "+d"(c[2 * half + 1])
                 : "d"(half == 0 ? upper : lower), "d"(right));
  }
#endif
}

template <class T>
struct WideMath {
  using Storage = T;
  using Sum = double;
  static constexpr int rounds = 8 / sizeof(T);  // A fragment of f32 has 8 of k.

  __device__ static double widened(double word) { return word; }
  __device__ static double widened(unsigned word) { return __uint_as_float(word); }

  template <int Down, int Across>
  __device__ static void multiply(Fragment<T> (&a)[Down], Fragment<T> (&b)[Across], double* sums) {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      for_each_piece<Down, Across>(sums, [&](int i, int j, double* c) {
        mma_f64(c, widened(a[i].words[2 * round]), widened(a[i].words[2 * round + 1]),
                widened(b[j / 2].words[j % 2 * rounds + round]));
      });
    }
  }
};

template <class T>
KernelChoice choice(const GpuTraits& gpu, const GemmOp& op) {
  using Math = WideMath<T>;
  return choose_tiles(gpu, op, "mma",
                      {mma_kernel<Math, MmaBlock<128, 128, 128, 2, 4, 3>>(0.97),
                       mma_kernel<Math, MmaBlock<128, 64, 128, 4, 2, 4>>(0.94),
                       mma_kernel<Math, MmaBlock<64, 32, 128, 2, 2, 4>>(0.93),
                       mma_kernel<Math, MmaBlock<32, 32, 128, 2, 2, 6>>(0.88)},
                      {128, sizeof(T), sizeof(T)});
}

struct WideInstruction {
  using Sum = double;
  static constexpr int products = 16 * 8 * 4;

  __device__ static void run(double* sums, unsigned word) { mma_f64(sums, word, word, word); }
};

}  // namespace

double measure_f64_rate(const GpuTraits& gpu) { return measure_rate<WideInstruction>(gpu); }

KernelChoice choose_mma_f64(const GpuTraits& gpu, const GemmOp& op) {
  return op.precision == Precision::f64 ? choice<double>(gpu, op) : choice<float>(gpu, op);
}

}  // namespace gemmate::gpu
