#pragma once

// The int8 kernels' epilogue.

#include "backends/gpu/nvidia/gemm/fragments.cuh"
#include "backends/gpu/nvidia/gemm/ozaki/ozaki.h"

namespace gemmate::gpu::ozaki {

static __constant__ const Tables tables;

/// For a warp's 16 x 8 pieces in row-major order, `Cols` to a row.
template <int Cols, int Count>
__device__ __forceinline__ void store_sums(const Sums& to, const int (&sums)[Count], int top,
                                           int left, int plane) {
  const int lane = threadIdx.x % 32;
  const auto for_each_piece = [&](const auto& use) {
#pragma unroll
    for (int piece = 0; piece < Count / 4; ++piece) {
      const int down = piece / (Cols / 8) * 16;
      const int across = piece % (Cols / 8) * 8;
      if (down < to.rows - top && across < to.cols - left) use(sums + piece * 4, down, across);
    }
  };

  if (to.moduli != nullptr) {
    const Modulus modulus = tables.moduli[plane];
    std::uint32_t* const first = to.word(plane, top, left, lane);
    for_each_piece([&](const int* four, int down, int across) {
      std::uint32_t bytes = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bytes += modulus.residue(Integer<1>{static_cast<std::uint32_t>(four[i])}) << i * 8;
      }
      first[std::int64_t{down / 4} * to.cols + across * 4] = bytes;
    });
    return;
  }

  float least = 1;
  for_each_piece([&](const int* four, int down, int across) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float a = to.a_lines[top + down + lane / 4 + i / 2 * 8].unit_in_norm;
      const float b = to.b_lines[left + across + lane % 4 * 2 + i % 2].unit_in_norm;
      least = fminf(least, static_cast<float>(four[i]) * a * b);
    }
  });
  // Floats that are not negative order as their bits do.
  const unsigned bits = __reduce_min_sync(~0U, __float_as_uint(least));
  if (lane == 0) atomicMin(reinterpret_cast<unsigned*>(to.least_overlap), bits);
}

}  // namespace gemmate::gpu::ozaki
