#pragma once

#include "backends/gpu/gemm.h"

namespace gemmate::gpu {

/// mma.sync in bf16, f16 and tf32.
Route route_mma_narrow(const GpuTraits& gpu, const GemmOp& op);
/// mma.sync in f64. f32 is widened to f64 as it is read, and rounded once at the end.
Route route_mma_f64(const GpuTraits& gpu, const GemmOp& op);

/// wgmma in bf16, f16 and tf32.
Route route_hopper(const GpuTraits& gpu, const GemmOp& op);

/// An f32 operand as two f16 matrices: x = (high + low / 2^11) * 2^(its line's exponent).
struct SplitOperand {
  Operand high;
  Operand low;
  const unsigned* largest;  ///< the bits of each line's largest magnitude
};

inline constexpr float low_part_scale = 2048;

/// Dividing a line by 2 to this power brings its largest magnitude into [2^14, 2^15).
GEMMATE_HD int line_exponent(unsigned largest) {
  return static_cast<int>(largest >> 23) - 127 - 14;
}

Tiling tiling_of_split(const GpuTraits& gpu, const GemmOp& op);
void launch_hopper(Launcher& launcher, const GemmOp& op, const Tiling& tiling,
                   const SplitOperand& a, const SplitOperand& b, Guard guard);
/// f32 as three f16 products where the device finds that safe, else as route_mma_f64.
Route route_split(const GpuTraits& gpu, const GemmOp& op);

namespace persistent {
/// Null where the kernel does not fit, or should be slower than single ops.
std::unique_ptr<WholeStepPlan> plan_steps(const GpuTraits& gpu, const WholeStepOp& op);
}  // namespace persistent

/// "vendor" (cuBLASLt) and "cublas".
std::vector<GemmKernel> cublas_kernels(Device& device, const GpuTraits& gpu);

}  // namespace gemmate::gpu
