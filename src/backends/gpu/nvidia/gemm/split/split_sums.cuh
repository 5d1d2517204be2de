#pragma once

// How the Hopper kernel sums the products of f32 operands' parts. See split.h.

#include <array>

#include "backends/gpu/nvidia/gemm/hopper_ring.cuh"
#include "backends/gpu/nvidia/gemm/split/unscale.cuh"

namespace gemmate::gpu {

/// Moves the leading 8 bits of each total, `tops` + `sums`, into `tops`, which are bf16.
template <int Count>
__device__ __forceinline__ void carry(float (&sums)[Count], uint4 (&tops)[Count / 8][32]) {
#pragma unroll
  for (int i = 0; i < Count; i += 8) {
    uint4& mine = tops[i / 8][threadIdx.x % 32];
    auto eight = bits_as<std::array<BFloat16, 8>>(uint4{mine});
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float old = to_float(eight[j]);
      eight[j].bits = __float_as_uint(old + sums[i + j]) >> 16;
      sums[i + j] += old - to_float(eight[j]);
    }
    mine = bits_as<uint4>(eight);
  }
}

/// Tensor cores round toward zero, so the product of the high parts is taken out of them after
/// each 32 of k and summed to nearest. The cross terms are 2^8 or 2^11 times smaller, and can
/// stay. Now and then the bulk of each sum is set aside in `tops`, so that the error does not grow
/// with k.
template <class Block, bool AKMajor, bool BKMajor>
__device__ __forceinline__ void sum_split_tile(RingReader<Block>& ring, int steps,
                                               float (&sums)[Block::cols / 2],
                                               uint4 (&tops)[Block::cols / 16][32]) {
  constexpr int count = Block::cols / 2;
  constexpr int steps_per_carry = 8;
  constexpr bool in_three = Block::planes == 3;
  constexpr float cross_scale = in_three ? 1 : 1 / low_part_scale;
  for (auto& row : tops) row[threadIdx.x % 32] = {};
  float high[count];
  float cross[count];
#pragma unroll
  for (float& sum : sums) sum = 0;
  bool crossed = false;  // whether `cross` holds sums
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const auto tiles = ring.acquire();
    const unsigned a = tiles.a;
    const unsigned b = tiles.b;
#pragma unroll
    for (int slice = 0; slice < 4; slice += 2) {
      const auto multiply = [&](float(&into)[count], int a_plane, int b_plane, bool add) {
        wgmma_slices<typename Block::Element, AKMajor, BKMajor, 2>(
            into, a + a_plane * Block::plane_bytes, b + b_plane * Block::plane_bytes, slice, add);
      };
      wgmma_begin();
      multiply(high, 0, 0, false);
      wgmma_commit();
      multiply(cross, 0, 1, crossed || slice > 0);
      multiply(cross, 1, 0, true);
      if constexpr (in_three) {
        multiply(cross, 1, 1, true);
        multiply(cross, 0, 2, true);
        multiply(cross, 2, 0, true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      pin(high);
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] += high[i];
      pin(sums);
    }
    wgmma_wait<0>();
    ring.release();
    crossed = true;
    if (step % steps_per_carry != steps_per_carry / 2) continue;
    carry(sums, tops);
    if (in_three && step + 1 < steps) {  // These cross terms are too large to stay for ever.
      pin(cross);
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] += cross[i];
      pin(sums);
      crossed = false;
    }
  }
  pin(cross);
#pragma unroll
  for (int i = 0; i < count; i += 8) {
    const auto eight = bits_as<std::array<BFloat16, 8>>(uint4{tops[i / 8][threadIdx.x % 32]});
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      sums[i + j] = sums[i + j] + cross[i + j] * cross_scale + to_float(eight[j]);
    }
  }
  __syncwarp();  // The epilogue's patch takes the place of `tops`.
}

}  // namespace gemmate::gpu
