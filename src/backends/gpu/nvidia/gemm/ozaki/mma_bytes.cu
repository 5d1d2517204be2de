// The int8 products on mma.sync.

#include "backends/gpu/nvidia/gemm/mma_gemm.cuh"
#include "backends/gpu/nvidia/gemm/ozaki/sums.cuh"
#include "backends/gpu/nvidia/gemm/probe.cuh"

namespace gemmate::gpu::ozaki {
namespace {

__device__ __forceinline__ void mma_int8(int* c, const unsigned* left, const unsigned* right) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

struct ByteMath {
  using Storage = BytePair;
  using Sum = int;
  static constexpr int products = 16 * 8 * 32;

  template <int Down, int Across>
  __device__ static void multiply(Fragment<Storage> (&a)[Down], Fragment<Storage> (&b)[Across],
                                  int* sums) {
    for_each_piece<Down, Across>(
        sums, [&](int i, int j, int* c) { mma_int8(c, a[i].words, b[j / 2].words + j % 2 * 2); });
  }

  __device__ static void run(int* sums, unsigned word) {
    const unsigned words[4] = {word, word, word, word};
    mma_int8(sums, words, words);
  }
};

using Block = MmaBlock<128, 256, 64, 2, 4, 4>;

struct Arguments {
  Operand a;
  Operand b;
  TileOrder order;
  Sums sums;
};

__global__ void __launch_bounds__(Block::threads, 1) multiply_bytes(const Arguments product) {
  extern __shared__ __align__(128) Quad<float> ring[];
  const TilePlace place = product.order[blockIdx.x];
  const unsigned warp = threadIdx.x / 32;
  const unsigned warp_row = warp / Block::warps_across * Block::warp_rows;
  const unsigned warp_col = warp % Block::warps_across * Block::warp_cols;
  await_previous_kernel();
  if (place.split >= product.sums.products()) return;

  int sums[Block::warp_rows * Block::warp_cols / 32] = {};
  multiply_tiles<ByteMath, Block, true, true>(product, place, shared_address(ring), warp_row,
                                              warp_col, sums);
  asm volatile("cp.async.wait_all;" ::: "memory");
  store_sums<Block::warp_cols>(product.sums, sums, place.row * Block::rows + warp_row,
                               place.col * Block::cols + warp_col, place.split);
}

}  // namespace

ByteProduct plan_mma_bytes(const GpuTraits& gpu, ProductSize size) {
  const Tiling tiling{.tile = {Block::rows, Block::cols, Block::depth_bytes / 2, 0.9}};
  const double cycles = byte_cycles(gpu, size, tiling, {gpu.rates.int8 / 2, sizeof(BytePair), 1});
  return {cycles,
          [=](Launcher& launcher, const Operand& a, const Operand& b, int planes, Sums sums) {
            Tiling all = tiling;
            all.splits = planes;
            const TileOrder order({a.lines, b.lines, a.depth}, all);
            launcher.launch(multiply_bytes, {order.count(), Block::threads, Block::shared_bytes},
                            {a, b, order, sums});
          }};
}

}  // namespace gemmate::gpu::ozaki

namespace gemmate::gpu {

double measure_int8_rate(const GpuTraits& gpu) { return measure_rate<ozaki::ByteMath>(gpu); }

}  // namespace gemmate::gpu
