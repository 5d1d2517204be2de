// Each pass of a convolution as one product of patches.

#include "backends/gpu/layers/layers.h"
#include "core/numbers.h"

namespace gemmate::gpu {
namespace {

using Pass = ConvolutionOp::Pass;

Patches patches_along(ConstMatrixView image, const PatchAxis& down, const PatchAxis& across) {
  const std::int64_t samples = image.rows / down.size / across.size;
  return {image,
          down,
          across,
          Divisor(std::max<std::int64_t>(image.cols, 1)),
          static_cast<int>(samples * down.outputs.value() * across.outputs.value()),
          static_cast<int>(image.cols * down.kernel.value() * across.kernel.value())};
}

// The input's gradient is a convolution of the output's, spread out by the stride, with the taps
// in reverse order.
PatchAxis backward_axis(const Slide& slide) {
  return {slide.outputs(),
          1,
          slide.kernel - 1 - slide.padding,
          Divisor(slide.kernel),
          Divisor(slide.size),
          Divisor(slide.stride)};
}

// `flipped` is read for the input's gradient.
PatchGemm gemm_of(const ConvolutionOp& op, ConstMatrixView flipped) {
  const bool backward = op.pass == Pass::input_gradient;
  const bool transposed = op.pass == Pass::weight_gradient;
  const Patches patches =
      backward ? patches_along(op.y, backward_axis(op.window.down), backward_axis(op.window.across))
               : patches_of(op.x, op.window);
  const ConstMatrixView a{nullptr, patches.image.type, patches.rows, patches.cols,
                          round_up(patches.cols, 64)};
  const ConstMatrixView b = backward ? flipped.transposed() : transposed ? op.y : op.weights;
  return {patches,
          transposed,
          {transposed ? a.transposed() : a, b, op.result(), op.precision, op.epilogue}};
}

// Pixels that the kernels cannot read in whole vectors, as in a first layer, are repacked: their
// patches are written to the workspace.
KernelChoice choose_unfolded(const GpuTraits& gpu, const PatchGemm& gemm) {
  KernelChoice choice = choose_for_any_size(gpu, gemm.op, "auto", choose_auto);
  choice.run = [gemm](Launcher& launcher, Guard guard) {
    const Patches& patches = gemm.patches;
    const MatrixView matrix =
        take_matrix(launcher, gemm.op.a.type, patches.rows, round_up(patches.cols, 4))
            .block(0, 0, patches.rows, patches.cols);
    launcher.note("patches repacked");
    unfold(launcher, patches, matrix);
    GemmOp op = gemm.op;
    op.a = gemm.transposed ? matrix.transposed() : matrix;
    choose_for_any_size(launcher.gpu(), op, "auto", choose_auto).run(launcher, guard);
  };
  return choice;
}

KernelChoice choose_product(const GpuTraits& gpu, const PatchGemm& gemm) {
  const ConstMatrixView& image = gemm.patches.image;
  const bool in_place = rows_aligned(image, 16) && image.cols * size_of(image.type) % 16 == 0;
  return in_place && suits_tuned_kernels(gemm.op) ? choose_auto_for_patches(gpu, gemm)
                                                  : choose_unfolded(gpu, gemm);
}

}  // namespace

Patches patches_of(ConstMatrixView image, const Window& window) {
  const auto axis = [](const Slide& slide) {
    return PatchAxis{
        slide.size, slide.stride, slide.padding, Divisor(slide.kernel), Divisor(slide.outputs()),
        Divisor(1)};
  };
  return patches_along(image, axis(window.down), axis(window.across));
}

KernelChoice choose_tiles(const GpuTraits& gpu, const PatchGemm& gemm, const std::string& name,
                          const std::vector<PatchKernel>& kernels, Rates rates) {
  rates.repeats_in_a = gemm.taps();
  const Tiling tiling = choose_tiling(gpu, size_of_product(gemm.op), shapes_of(kernels), rates);
  const TileOrder order(size_of_product(gemm.op), tiling);
  const auto run = [=, kernel = kernels[tiling.shape]](Launcher& launcher, Guard guard) {
    launcher.note(tiling);
    const Operand b = prepare_operand(launcher, gemm.op.b.transposed(), false, guard);
    with_splits(launcher, gemm.op, tiling.splits, guard, [&](const Output& output) {
      launcher.launch(kernel.function, {order.count(), kernel.threads, kernel.shared_bytes},
                      {{gemm.a(), b, order, output}, gemm.patches});
    });
  };
  return {name, tiling.cycles, run};
}

KernelChoice choose_convolution(const GpuTraits& gpu, const ConvolutionOp& op) {
  if (op.pass != Pass::input_gradient) return choose_product(gpu, gemm_of(op, {}));
  const auto take_flipped = [op](Launcher& launcher) {
    return take_matrix(launcher, op.weights.type, op.x.cols, op.window.taps() * op.y.cols);
  };
  Launcher rehearsal(gpu);
  KernelChoice choice = choose_product(gpu, gemm_of(op, take_flipped(rehearsal)));
  choice.run = [=](Launcher& launcher, Guard guard) {
    const MatrixView flipped = take_flipped(launcher);
    flip_weights(launcher, op.weights, flipped);
    choose_product(launcher.gpu(), gemm_of(op, flipped)).run(launcher, guard);
  };
  return choice;
}

}  // namespace gemmate::gpu
