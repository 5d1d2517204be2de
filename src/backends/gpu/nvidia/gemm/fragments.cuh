#pragma once

#include "backends/gpu/gemm/output.cuh"

// mma.sync and wgmma leave sums in one layout. Of each 16 x 8 piece, lane l holds four: columns
// 2 (l % 4) and the next, in row l / 4 and then in the row 8 below.
namespace gemmate::gpu {

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// A warp's shared memory for turning 16 rows of sums into quads. The padding spreads the banks.
template <class Real, int Cols = 32>
using Patch = Quad<Real>[16][Cols / 4 + 2];

/// Stores a warp's sums, which are those of 16 x 8 pieces in row-major order, `Cols` to a row.
/// It leaves out the patches before `first_col`.
template <class Storage, int Cols, class Real, int PatchQuads, class Sum, int Count>
__device__ __forceinline__ void store_fragments(const Output& output, const Sum (&sums)[Count],
                                                Quad<Real> (&patch)[16][PatchQuads], int top,
                                                int left, int split, int first_col = 0) {
  struct alignas(2 * sizeof(Real)) Pair {
    Real first, second;
  };
  constexpr int quads = PatchQuads - 2;
  constexpr int patch_sums = quads * 2;
  constexpr int across = Cols / (quads * 4);
  constexpr int rows_at_once = 32 / quads;
  const int lane = threadIdx.x % 32;

#pragma unroll 1
  for (int turn = 0; turn < Count / patch_sums; ++turn) {
    const int row = top + turn / across * 16;
    const int col = left + turn % across * quads * 4;
    if (row >= output.c.rows || col >= output.c.cols || col < first_col) continue;
    // Registers cannot be indexed, so each turn picks its own out of the unrolled whole. The
    // compiler would make an index of a test that it could see through.
    unsigned chosen = 1U << turn;
    asm("" : "+r"(chosen));
#pragma unroll
    for (int first = 0; first < Count; first += patch_sums) {
      if ((chosen & 1U << first / patch_sums) == 0) continue;
#pragma unroll
      for (int i = 0; i < patch_sums / 2; ++i) {
        reinterpret_cast<Pair*>(patch[lane / 4 + i % 2 * 8])[i / 2 * 4 + lane % 4] = {
            static_cast<Real>(sums[first + 2 * i]), static_cast<Real>(sums[first + 2 * i + 1])};
      }
    }
    __syncwarp();
    store_staged<Storage, 16 / rows_at_once>(
        output, StagedQuads<Real>{&patch[lane / quads][lane % quads], rows_at_once * PatchQuads,
                                  row + lane / quads, rows_at_once, col + lane % quads * 4, split});
    __syncwarp();
  }
}

/// Starts what the epilogue will read for a warp's first 16 rows on its way to the L2 cache.
template <int Cols>
__device__ __forceinline__ void prefetch_inputs(const Output& output, int top, int left) {
  const auto prefetch = [](const void* base, std::int64_t bytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(base) + bytes));
  };
  const MatrixView& c = output.c;
  const int lane = threadIdx.x % 32;
  if (output.epilogue.bias != nullptr && lane * 32 < Cols && left + lane * 32 < c.cols) {
    prefetch(output.epilogue.bias, (left + lane * 32) * std::int64_t{c.type == DType::f64 ? 8 : 4});
  }
  // Only for narrow tiles, which serve the products that are bound by latency.
  if (output.epilogue.gate == Gate::none || Cols > 128 || !output.simple ||
      top + lane / 2 >= c.rows)
    return;
  const int size = static_cast<int>(size_of(c.type));
#pragma unroll 1
  for (int col = left + lane % 2 * 32; col < left + Cols && col < c.cols; col += 64) {
    prefetch(output.epilogue.saved, ((top + lane / 2) * c.row_stride + col) * size);
  }
}

/// Calls `body` with the two operands' `k_major` as constants.
template <class Body>
__device__ __forceinline__ void with_layouts(bool a_k_major, bool b_k_major, const Body& body) {
  if (a_k_major) {
    b_k_major ? body(std::true_type{}, std::true_type{})
              : body(std::true_type{}, std::false_type{});
  } else {
    b_k_major ? body(std::false_type{}, std::true_type{})
              : body(std::false_type{}, std::false_type{});
  }
}

}  // namespace gemmate::gpu
