#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/gpu/fusions/fused_ops.h"
#include "backends/gpu/gemm/tiling.h"
#include "backends/gpu/ops/ops.h"
#include "device/device.h"

namespace gemmate {
struct WholeStepOp;  // backends/whole_step.h
class WholeStepPlan;
}  // namespace gemmate

// What all the GEMM kernels share on the host: operands, outputs, repacking and the split of k.
namespace gemmate::gpu {

/// A, or B transposed: `lines` of `depth` elements along k. Memory holds rows that are `stride`
/// apart and aligned to 16 bytes; a row is one line if `k_major`, else one k of all the lines.
struct Operand {
  const void* data;
  std::int64_t stride;
  int lines;
  int depth;
  bool k_major;
};

/// Where a kernel's sums go. Each part of a split k has its own matrix, `split_stride` apart.
struct Output {
  MatrixView c;
  Epilogue epilogue;
  std::int64_t split_stride = 0;
  bool simple = false;   ///< contiguous rows, and no epilogue but scaling, bias, ReLU and gates
  bool aligned = false;  ///< C, bias and saved can be reached in quads
  Guard guard;
};

/// The arguments of a kernel that gives each block one tile.
struct Product {
  Operand a;
  Operand b;
  TileOrder order;
  Output output;
};

/// One way of computing an op that has at least one product to sum.
struct KernelChoice {
  std::string kernel;
  double cycles = 0;  ///< estimated, repacking included
  std::function<void(Launcher&, Guard)> run;
  double gain = 1;                                            ///< see KernelPlan::gain_over_native
  std::shared_ptr<const KernelChoice> native = nullptr;       ///< see KernelPlan::without_emulation
  std::optional<std::int64_t> verdict_offset = std::nullopt;  ///< see KernelPlan::declined
  std::string fallback = {};                                  ///< see KernelPlan::fallback_kernel
};
using KernelChooser = std::function<KernelChoice(const GpuTraits&, const GemmOp&)>;

template <class Arguments>
struct KernelOf {
  TileShape shape;
  int threads;
  int shared_bytes;
  void (*function)(Arguments);
};
using TileKernel = KernelOf<Product>;

template <class Arguments>
std::vector<TileShape> shapes_of(const std::vector<KernelOf<Arguments>>& kernels) {
  std::vector<TileShape> shapes;
  shapes.reserve(kernels.size());
  for (const KernelOf<Arguments>& kernel : kernels) shapes.push_back(kernel.shape);
  return shapes;
}

inline ProductSize size_of_product(const GemmOp& op) { return {op.c.rows, op.c.cols, op.a.cols}; }

/// A matrix in the workspace, with rows aligned to 128 bytes.
MatrixView take_matrix(Launcher& launcher, DType type, std::int64_t rows, std::int64_t cols);

/// `lines` is A, or B transposed. It is repacked into the workspace unless kernels can read it in
/// place; with `k_major_only`, also if it does not run along k.
Operand prepare_operand(Launcher& launcher, ConstMatrixView lines, bool k_major_only, Guard guard);
/// Nothing if it would be repacked.
std::optional<Operand> in_place(ConstMatrixView lines, bool k_major_only);
double repacking_cycles(const GpuTraits& gpu, const GemmOp& op, bool k_major_only);

Output output_of(MatrixView c, const Epilogue& epilogue, Guard guard);

/// Calls `multiply` with the op's own output, or with one for parts that are then summed, and
/// multiplied by `parts_scale`.
void with_splits(Launcher& launcher, const GemmOp& op, int splits, Guard guard,
                 const std::function<void(const Output&)>& multiply, float parts_scale = 1);

/// Adds `count` matrices of sums in order, and stores the total through `output`'s epilogue.
void finish_sums(Launcher& launcher, const Output& parts, int count, const Output& output,
                 float scale = 1);

/// The cheapest use of one of `kernels`.
KernelChoice choose_tiles(const GpuTraits& gpu, const GemmOp& op, const std::string& name,
                          const std::vector<TileKernel>& kernels, const Rates& rates);

KernelChoice choose_naive(const GpuTraits& gpu, const GemmOp& op);
KernelChoice choose_coalesced(const GpuTraits& gpu, const GemmOp& op);
KernelChoice choose_tiled(const GpuTraits& gpu, const GemmOp& op);
KernelChoice choose_register_tiled(const GpuTraits& gpu, const GemmOp& op);

/// They need something to sum, and count rows, columns and k in 32 bits.
bool suits_tuned_kernels(const GemmOp& op);
/// `chooser`'s choice if the op suits the tuned kernels, and else a simple kernel called `name`.
KernelChoice choose_for_any_size(const GpuTraits& gpu, GemmOp op, const std::string& name,
                                 const KernelChooser& chooser);

/// Null without a choice.
std::unique_ptr<KernelPlan> make_plan(const GpuTraits& gpu,
                                      const std::optional<KernelChoice>& choice);
GemmKernel table_entry(const GpuTraits& gpu, const std::string& name, const KernelChooser& chooser,
                       std::vector<Precision> precisions = {Precision::f64, Precision::f32,
                                                            Precision::tf32, Precision::bf16,
                                                            Precision::f16});
std::vector<GemmKernel> portable_kernels(const GpuTraits& gpu);

// Each vendor's folder defines these.

/// Fills in the rest of `gpu`, which is the thread's device and has no missing_code.
void find_features(GpuTraits& gpu, const DeviceProperties& properties);
std::vector<GemmKernel> native_kernels(Device& device, const GpuTraits& gpu);
KernelChoice choose_auto(const GpuTraits& gpu, const GemmOp& op);
std::unique_ptr<WholeStepPlan> native_whole_step(const GpuTraits& gpu, const WholeStepOp& op);
/// Nothing for what the plain ops do as well.
std::optional<KernelChoice> choose_fused_loss(const GpuTraits& gpu, const FusedLossOp& op);
std::optional<KernelChoice> choose_fused_optimizer(const GpuTraits& gpu,
                                                   const FusedOptimizerOp& op);
std::optional<KernelChoice> choose_native_pool_fusion(const GpuTraits& gpu, const PoolFusion& op);

}  // namespace gemmate::gpu
