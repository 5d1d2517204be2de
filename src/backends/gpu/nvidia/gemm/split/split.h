#pragma once

#include "backends/gpu/nvidia/kernels.h"

// f32 at the tensor cores' speed: each element is split into 16-bit parts, and products of parts
// are summed. Whether that is as good as SGEMM depends on the data, so the device decides.
namespace gemmate::gpu {

/// In f16, x = (high + low / low_part_scale) * 2^(its line's exponent).
inline constexpr float low_part_scale = 2048;

/// Dividing a line by 2 to this power brings its largest magnitude into [2^14, 2^15).
GEMMATE_HD int line_exponent(unsigned largest) {
  return static_cast<int>(largest >> 23) - 127 - 14;
}

/// In bf16, x = (high + middle + low) / bf16_part_scale, exactly: the scale brings the least f32
/// up to the least bf16.
inline constexpr float bf16_part_scale = 0x1p16F;

/// Of sums in that many parts. Where k is cut, it is applied to the total, since a denormal result
/// would otherwise be rounded once for each piece.
GEMMATE_HD constexpr float scale_of_parts(int parts) {
  return parts == 3 ? 1 / (bf16_part_scale * bf16_part_scale) : 1;
}

struct PartsProduct {
  const char* kernel;
  double cycles;
  std::function<void(Launcher&, const PlanarOperand& a, const PlanarOperand& b, Guard)> run;
};

/// For operands in two parts of f16, or three of bf16.
PartsProduct plan_mma_parts(const GpuTraits& gpu, const GemmOp& op, int parts);
PartsProduct plan_hopper_parts(const GpuTraits& gpu, const GemmOp& op, int parts);
using PartsPlanner = decltype(&plan_mma_parts);

/// f32 as three f16 products where the device finds that safe, else as `fallback`.
KernelChoice choose_split_f16(const GpuTraits& gpu, const GemmOp& op, PartsPlanner plan,
                              const KernelChoice& fallback);
/// f32 as six bf16 products where the device finds that safe, else as `fallback`.
KernelChoice choose_split_bf16(const GpuTraits& gpu, const GemmOp& op, PartsPlanner plan,
                               const KernelChoice& fallback);

}  // namespace gemmate::gpu
