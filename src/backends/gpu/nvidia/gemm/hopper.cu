// The Hopper kernel's tiles in bf16, f16 and tf32.

#include "backends/gpu/nvidia/gemm/hopper_gemm.cuh"

namespace gemmate::gpu {
namespace {

// Narrow tiles are bound by reads of shared memory. A tile that ends within a box of a B that does
// not run along k loads more than it uses, and its neighbours start inside a cache line.
template <class T>
std::vector<HopperKernel> kernels_of(bool b_k_major) {
  const double ragged = b_k_major ? 1 : 0.88;
  return {hopper_kernel<T, 1, 128, 256>(1),
          hopper_kernel<T, 1, 128, 192>(0.96),
          hopper_kernel<T, 1, 128, 128>(0.91),
          hopper_kernel<T, 1, 128, 64>(0.68),
          hopper_kernel<T, 1, 64, 64>(0.51),
          hopper_kernel<T, 1, 64, 128>(0.69),
          hopper_kernel<T, 1, 64, 192>(0.79),
          hopper_kernel<T, 1, 128, 160>(0.91 * ragged),
          hopper_kernel<T, 1, 128, 224>(0.99 * ragged)};
}

}  // namespace

KernelChoice choose_hopper(const GpuTraits& gpu, const GemmOp& op) {
  const bool k_major_only = op.precision == Precision::tf32;
  const bool b_k_major = op.b.row_stride == 1;
  const std::vector<HopperKernel> kernels = k_major_only ? kernels_of<float>(true)
                                            : op.precision == Precision::bf16
                                                ? kernels_of<BFloat16>(b_k_major)
                                                : kernels_of<Half>(b_k_major);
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
