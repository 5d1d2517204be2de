// The Hopper kernel's tiles in bf16, f16 and tf32.

#include "backends/gpu/nvidia/gemm/hopper_gemm.cuh"

namespace gemmate::gpu {
namespace {

// Narrow tiles are bound by reads of shared memory.
template <class T>
std::vector<HopperKernel> kernels_of() {
  return {hopper_kernel<T, 1, 128, 256>(1), hopper_kernel<T, 1, 128, 192>(0.96),
          hopper_kernel<T, 1, 128, 128>(0.91), hopper_kernel<T, 1, 128, 64>(0.68),
          hopper_kernel<T, 1, 64, 64>(0.51)};
}

}  // namespace

KernelChoice choose_hopper(const GpuTraits& gpu, const GemmOp& op) {
  const bool k_major_only = op.precision == Precision::tf32;
  const std::vector<HopperKernel> kernels = k_major_only ? kernels_of<float>()
                                            : op.precision == Precision::bf16
                                                ? kernels_of<BFloat16>()
                                                : kernels_of<Half>();
  const Tiling tiling = hopper_tiling(gpu, op, shapes_of(kernels), 1);
  const KernelChoice choice = {
      "hopper", tiling.cycles + repacking_cycles(gpu, op, k_major_only),
      [=, kernel = kernels[tiling.shape]](Launcher& launcher, Guard guard) {
        const Operand a = prepare_operand(launcher, op.a, k_major_only, guard);
        const Operand b = prepare_operand(launcher, op.b.transposed(), k_major_only, guard);
        launch_hopper(launcher, kernel, op, tiling, {{a}}, {{b}}, guard);
      }};
  const auto turning = k_major_only ? choose_hopper_turning(gpu, op) : std::nullopt;
  return turning && turning->cycles < choice.cycles ? *turning : choice;
}

}  // namespace gemmate::gpu
