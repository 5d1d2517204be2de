#pragma once

// Rung 6: Hopper. Producer warps have TMA fill a ring of tiles. Each consumer, a group of four
// warps, multiplies 64 rows with wgmma. Barriers pass each stage to and fro, so neither waits for
// the other's instructions. Blocks stay for many tiles, so the ring is full again while one is
// stored, and the blocks of a cluster load the operands that they share once, for all.

#include "backends/gpu/nvidia/gemm/deferred_store.cuh"
#include "backends/gpu/nvidia/gemm/hopper_launch.cuh"
#include "backends/gpu/nvidia/gemm/split/split_sums.cuh"

namespace gemmate::gpu {

/// The first step has only `slices`. `meanwhile` runs while the tensor cores are busy.
template <class Block, bool AKMajor, bool BKMajor, class Sum, class Meanwhile>
__device__ __forceinline__ void sum_tile(RingReader<Block>& ring, int steps, int slices,
                                         Sum (&sums)[Block::cols / 2], const Meanwhile& meanwhile) {
  using T = typename Block::Element;
  // The first wgmma stands alone: in a loop, ptxas would make all of them wait for each other.
  const auto first = ring.acquire();
  wgmma_begin();
  wgmma_slices<T, AKMajor, BKMajor, 1>(sums, first.a, first.b, 0, false);
  wgmma_commit();
#pragma unroll 1
  for (int slice = 1; slice < slices; ++slice) {
    wgmma_begin();
    wgmma_slices<T, AKMajor, BKMajor, 1>(sums, first.a, first.b, slice, true);
    wgmma_commit();
  }
#pragma unroll 1
  for (int step = 1; step < steps; ++step) {
    const auto [a, b] = ring.acquire();
    wgmma_begin();
    wgmma_slices<T, AKMajor, BKMajor, 4>(sums, a, b, 0, true);
    wgmma_commit();
    wgmma_wait<1>();
    ring.release();
    meanwhile();
  }
  wgmma_wait<0>();
  pin(sums);
  ring.release();
}

template <class Block>
__device__ __forceinline__ void consume(const HopperProduct& product, const Membership& member,
                                        typename Block::Shared& shared, int warp) {
  using Storage = typename Block::Storage;
  constexpr bool can_hold = Block::holds_sums;
  RingReader<Block> ring(shared, member.size, warp);
  DeferredStore<Storage, Block::cols> deferred(product.output, shared.scratch[warp].patch);
  const auto store_piece = [&] {
    if constexpr (can_hold) {
      if (deferred.pending()) deferred.store_piece();
    }
  };

  for (int index = member.first;; index += member.step) {
    const bool more = index < member.end;
    const TilePlace place = product.order[index];
    const int2 corner = member.corner<Block>(product, place);
    const int top = corner.y + warp * 16;
    float sums[Block::cols / 2];
    if (more) {
      prefetch_inputs<Block::cols>(product.output, top, corner.x);
      const int slices = last_slices<Block>(product, place);
      if constexpr (sizeof(typename Block::Element) == 4) {
        sum_tile<Block, true, true>(ring, place.steps, slices, sums, store_piece);
      } else {
        with_layouts(product.a.k_major, product.b.k_major, [&](auto a_k_major, auto b_k_major) {
          if constexpr (Block::planes > 1) {
            sum_split_tile<Block, a_k_major, b_k_major>(ring, place.steps, sums,
                                                        shared.scratch[warp].tops);
          } else {
            sum_tile<Block, a_k_major, b_k_major>(ring, place.steps, slices, sums, store_piece);
          }
        });
      }
    }
#pragma unroll 1
    while (can_hold && deferred.pending()) store_piece();
    if (!more) return;

    if constexpr (Block::planes > 1) {
      unscale<Block::planes, Block::cols>(product.a.largest, product.b.largest, product.output,
                                          sums, top, corner.x);
    }
    if (can_hold && product.defer) {
      deferred.hold(sums, top, corner.x);
    } else {
      store_fragments<Storage, Block::cols>(product.output, sums, shared.scratch[warp].patch, top,
                                            corner.x, place.split);
      deferred.forget();
    }
  }
}

template <class Block, class Arguments>
__global__ void __launch_bounds__(Block::threads, 1)
    hopper_gemm(const __grid_constant__ Arguments product) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(memory);
  const Membership member(product);
  // The shuffle tells the compiler that the value is the same in all lanes.
  const int warp = __shfl_sync(0xFFFFFFFFU, threadIdx.x / 32, 0);
  open_ring<Block>(product, member, shared, warp);
  if (Block::planes > 1 && !product.output.guard.open()) return;

  if (warp >= Block::consumer_warps) {
    run_producer<Block>(product, member, shared, warp);
  } else {
    take_registers<Block>();
    consume<Block>(product, member, shared, warp);
  }
}

template <class T, int Planes, int Rows, int Cols, class Arguments = HopperProduct>
KernelOf<Arguments> hopper_kernel(double efficiency) {
  using Block = HopperBlock<T, Planes, Rows, Cols>;
  return {{Rows, Cols, Block::depth, efficiency, Block::holds_sums},
          Block::threads,
          Block::shared_bytes,
          hopper_gemm<Block, Arguments>};
}

}  // namespace gemmate::gpu
