// The int8 products on wgmma.

#include "backends/gpu/nvidia/gemm/hopper_gemm.cuh"
#include "backends/gpu/nvidia/gemm/ozaki/sums.cuh"

namespace gemmate::gpu::ozaki {
namespace {

using Block = HopperBlock<BytePair, 1, 128, 256>;

struct Arguments : HopperProduct {
  Sums sums;
};

__global__ void __launch_bounds__(Block::threads, 1)
    multiply_bytes(const __grid_constant__ Arguments product) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Block::Shared*>(memory);
  Membership member(product);
  const int warp = __shfl_sync(0xFFFFFFFFU, threadIdx.x / 32, 0);
  prepare_ring<Block>(product, member, shared, warp);
  await_previous_kernel();
  member.end = __shfl_sync(0xFFFFFFFFU, product.sums.tiles * product.sums.products(), 0);

  if (warp >= Block::consumer_warps) {
    run_producer<Block>(product, member, shared, warp);
    return;
  }
  take_registers<Block>();
  RingReader<Block> ring(shared, member, warp);
  await_ring(member);
  for (int index = member.first; index < member.end; index += member.step) {
    const TilePlace place = product.order[index];
    const int2 corner = member.corner<Block>(product, place);
    int sums[Block::cols / 2];
    sum_tile<Block, true, true>(ring, place.steps, 4, sums, [] {});
    store_sums<Block::cols>(product.sums, sums, corner.y + warp * 16, corner.x, place.split);
  }
}

}  // namespace

ByteProduct plan_hopper_bytes(const GpuTraits& gpu, ProductSize size) {
  const Tiling tiling{.tile = {Block::rows, Block::cols, Block::depth},
                      .cluster_rows = size.m > Block::rows ? 2 : 1};
  // wgmma has twice the rate that the probe finds for mma.sync.
  const double cycles = byte_cycles(gpu, size, tiling, {gpu.rates.int8, sizeof(BytePair), 1, true});
  return {cycles,
          [=](Launcher& launcher, const Operand& a, const Operand& b, int planes, Sums sums) {
            Tiling all = tiling;
            all.splits = planes;
            const GemmOp in_pairs{.a = {.cols = a.depth},
                                  .c = {.rows = a.lines, .cols = b.lines},
                                  .precision = Precision::f16};
            const HopperProduct product = hopper_product(in_pairs, all, {{a}}, {{b}}, {});
            sums.tiles = product.order.count() / planes;
            launcher.launch(multiply_bytes,
                            hopper_grid(gpu, product, Block::threads, Block::shared_bytes),
                            {product, sums});
          }};
}

}  // namespace gemmate::gpu::ozaki
