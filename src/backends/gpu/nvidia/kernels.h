#pragma once

#include "backends/gpu/gemm/patches.h"

namespace gemmate::gpu {

/// mma.sync in bf16, f16 and tf32.
KernelChoice choose_mma_narrow(const GpuTraits& gpu, const GemmOp& op);
KernelChoice choose_mma_narrow(const GpuTraits& gpu, const PatchGemm& gemm);
/// mma.sync in f64. f32 is widened to f64 as it is read, and rounded once at the end.
KernelChoice choose_mma_f64(const GpuTraits& gpu, const GemmOp& op);

/// See CoreRates.
double measure_f64_rate(const GpuTraits& gpu);
double measure_f32_rate(const GpuTraits& gpu);
double measure_f16_rate(const GpuTraits& gpu);
double measure_int8_rate(const GpuTraits& gpu);

/// What a kernel reads for A or B: the matrix, or its parts from the highest down.
struct PlanarOperand {
  std::vector<Operand> planes;
  const unsigned* largest = nullptr;  ///< for f16 parts: the bits of each line's largest magnitude
};

/// wgmma in bf16, f16 and tf32.
KernelChoice choose_hopper(const GpuTraits& gpu, const GemmOp& op);
/// mma.sync in f64, fed by TMA.
KernelChoice choose_hopper_f64(const GpuTraits& gpu, const GemmOp& op);
/// tf32 with no repacking of an operand that runs across k; nothing if there is none.
std::optional<KernelChoice> choose_hopper_turning(const GpuTraits& gpu, const GemmOp& op);
/// Nothing for patches that TMA cannot gather.
std::optional<KernelChoice> choose_hopper(const GpuTraits& gpu, const PatchGemm& gemm);

/// These need mma.sync.
std::optional<KernelChoice> choose_small_images(const GpuTraits& gpu, const ConvolutionPoolOp& op);
std::optional<KernelChoice> choose_small_images(const GpuTraits& gpu,
                                                const PooledConvolutionGradientOp& op);

/// These two need Hopper.
std::optional<KernelChoice> choose_hopper_fused_loss(const GpuTraits& gpu, const FusedLossOp& op);
std::optional<KernelChoice> choose_hopper_fused_optimizer(const GpuTraits& gpu,
                                                          const FusedOptimizerOp& op);

namespace persistent {
/// Null where the kernel does not fit, or should be slower than single ops.
std::unique_ptr<WholeStepPlan> plan_steps(const GpuTraits& gpu, const WholeStepOp& op);
}  // namespace persistent

/// "vendor" (cuBLASLt) and "cublas".
std::vector<GemmKernel> cublas_kernels(Device& device, const GpuTraits& gpu);

}  // namespace gemmate::gpu
