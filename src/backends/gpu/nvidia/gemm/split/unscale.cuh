#pragma once

#include "backends/gpu/nvidia/gemm/split/split.h"

namespace gemmate::gpu {

/// Undoes the scaling of the split operands, in a warp's 16 x 8 pieces, `Cols` to a row.
template <int Planes, int Cols, int Count>
__device__ __forceinline__ void unscale(const unsigned* a_largest, const unsigned* b_largest,
                                        const Output& output, float (&sums)[Count], int top,
                                        int left) {
  const MatrixView& c = output.c;
  if constexpr (Planes == 3) {
    if (output.split_stride != 0) return;
#pragma unroll
    for (float& sum : sums) sum *= scale_of_parts(3);
    return;
  }
  const auto exponent = [](const unsigned* largest, int line, std::int64_t lines) {
    return line_exponent(largest[min(line, static_cast<int>(lines) - 1)]);
  };
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int row = top + i / (Cols / 2) * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    const int col = left + i % (Cols / 2) / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    // In two halves, since 2 to the whole power may not be a float.
    const int power =
        max(exponent(a_largest, row, c.rows) + exponent(b_largest, col, c.cols), -252);
    sums[i] *= __int_as_float(((power >> 1) + 127) << 23);
    sums[i] *= __int_as_float((power - (power >> 1) + 127) << 23);
  }
}

}  // namespace gemmate::gpu
