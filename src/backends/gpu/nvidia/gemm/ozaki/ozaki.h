#pragma once

#include "backends/gpu/nvidia/gemm/ozaki/survey.h"
#include "backends/gpu/nvidia/kernels.h"

// What the passes over the operands share with the int8 kernels.
namespace gemmate::gpu::ozaki {

/// Two neighbours along k. The tiles of 16-bit numbers then move int8 unchanged, and an int8
/// instruction finds its bytes where the f16 one does.
struct BytePair {
  std::uint16_t bits;
};

/// Lines are padded to a multiple of this, with lines of zeros.
inline constexpr int line_group = 32;
/// k is padded to a multiple of this, which is one step of the deepest tile.
inline constexpr int depth_group = 128;

/// Where the int8 products go. Each is one part of a split k, so that a launch does them all.
struct Sums {
  int rows;  ///< padded, as `cols` is
  int cols;
  int tiles;  ///< of one product; filled in by the kernel's launch

  // The product of magnitudes only lowers `least_overlap`.
  const Line* a_lines;
  const Line* b_lines;
  float* least_overlap;

  // Those of residues are kept, reduced, as the tensor cores leave them: see `word`.
  const int* moduli;  ///< how many; null for the magnitudes
  std::uint32_t* residues;

  GEMMATE_HD int products() const { return moduli == nullptr ? 1 : *moduli; }

  /// A lane's four bytes of the 16 x 8 piece at (`top`, `left`).
  GEMMATE_HD std::uint32_t* word(int modulus, int top, int left, int lane) const {
    return residues + ((std::int64_t{modulus} * rows + top) / 4 * cols + left * 4 + lane);
  }
};

/// `a` and `b` are lines of BytePair, each with `planes` runs of k after one another.
struct ByteProduct {
  double cycles;  ///< see `byte_cycles`
  std::function<void(Launcher&, const Operand& a, const Operand& b, int planes, Sums)> run;
};

/// Of the product of magnitudes, and those of the least number of moduli.
inline double byte_cycles(const GpuTraits& gpu, ProductSize size, const Tiling& tiling,
                          const Rates& rates) {
  const std::int64_t rows = round_up(size.m, tiling.tile.rows);
  return tiling_cycles(gpu, {rows, size.n, size.k / 2}, tiling, rates) +
         tiling_cycles(gpu, {rows * least_moduli, size.n, size.k / 2}, tiling, rates);
}

/// Sizes are padded.
ByteProduct plan_mma_bytes(const GpuTraits& gpu, ProductSize size);
ByteProduct plan_hopper_bytes(const GpuTraits& gpu, ProductSize size);

using BytesPlanner = decltype(&plan_mma_bytes);

/// f64 from int8 products where the device finds that as accurate as DGEMM, else as `fallback`.
KernelChoice choose(const GpuTraits& gpu, const GemmOp& op, BytesPlanner plan,
                    const KernelChoice& fallback);

}  // namespace gemmate::gpu::ozaki
