// The Hopper kernel's tiles for the parts of f32 operands.

#include "backends/gpu/nvidia/gemm/hopper_gemm.cuh"

namespace gemmate::gpu {

PartsProduct plan_hopper_parts(const GpuTraits& gpu, const GemmOp& op, int parts) {
  const std::vector<HopperKernel> kernels =
      parts == 2 ? std::vector{hopper_kernel<Half, 2, 128, 128>(0.89),
                               hopper_kernel<Half, 2, 128, 64>(0.76)}
                 : std::vector{hopper_kernel<BFloat16, 3, 128, 128>(0.92),
                               hopper_kernel<BFloat16, 3, 128, 64>(0.76)};
  // The kernel that sums the splits is launched for the methods that decline, too.
  const Tiling tiling =
      hopper_tiling(gpu, op, shapes_of(kernels), parts, 1, 1.5 * streaming_cycles(gpu, 0));
  return {"hopper", tiling.cycles,
          [=, kernel = kernels[tiling.shape]](Launcher& launcher, const PlanarOperand& a,
                                              const PlanarOperand& b, Guard guard) {
            launch_hopper(launcher, kernel, op, tiling, a, b, guard);
          }};
}

}  // namespace gemmate::gpu
