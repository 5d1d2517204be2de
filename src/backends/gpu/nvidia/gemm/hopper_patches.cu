// The Hopper kernel for convolutions in bf16 and f16. TMA's im2col mode gathers the patches.

#include "backends/gpu/nvidia/gemm/hopper_gemm.cuh"

namespace gemmate::gpu {
namespace {

template <class T>
std::vector<KernelOf<HopperPatchProduct>> kernels_of() {
  return {hopper_kernel<T, 1, 128, 256, HopperPatchProduct>(),
          hopper_kernel<T, 1, 128, 128, HopperPatchProduct>(),
          hopper_kernel<T, 1, 128, 64, HopperPatchProduct>()};
}

/// The limits of a tensor map. A copy brings 64 channels of one tap.
bool tma_can_gather(const Patches& patches) {
  const auto fits = [](const PatchAxis& axis) {
    return axis.spacing.value() == 1 && axis.stride <= 8 && axis.kernel.value() <= 64 &&
           std::abs(axis.padding) <= 64;
  };
  const ConstMatrixView& image = patches.image;
  return size_of(image.type) == 2 && image.cols % 64 == 0 && fits(patches.down) &&
         fits(patches.across);
}

}  // namespace

std::optional<KernelChoice> choose_hopper(const GpuTraits& gpu, const PatchGemm& gemm) {
  if (!tma_can_gather(gemm.patches)) return std::nullopt;
  const GemmOp& op = gemm.op;
  const auto kernels =
      op.precision == Precision::bf16 ? kernels_of<BFloat16>() : kernels_of<Half>();
  const Tiling tiling = hopper_tiling(gpu, op, shapes_of(kernels), 1, gemm.taps());
  const auto run = [=, kernel = kernels[tiling.shape]](Launcher& launcher, Guard guard) {
    launcher.note(tiling);
    const Operand b = prepare_operand(launcher, op.b.transposed(), false, guard);
    with_splits(launcher, op, tiling.splits, guard, [&](const Output& output) {
      const HopperPatchProduct product = hopper_product(gemm, tiling, b, output);
      launcher.launch(kernel.function,
                      hopper_grid(launcher.gpu(), product, kernel.threads, kernel.shared_bytes),
                      product);
    });
  };
  return KernelChoice{"hopper", tiling.cycles, run};
}

}  // namespace gemmate::gpu
