#include "backends/gpu/gemm/gemm.h"

#include <cstdlib>
#include <optional>

#include "backends/gpu/stream.h"
#include "core/numbers.h"
#include "core/views.h"

namespace gemmate::gpu {
namespace {

class ChosenPlan final : public KernelPlan {
 public:
  ChosenPlan(const GpuTraits& gpu, KernelChoice choice) : gpu_(gpu), choice_(std::move(choice)) {
    Launcher rehearsal(gpu_);
    choice_.run(rehearsal, {});
    workspace_bytes_ = rehearsal.workspace_bytes();
  }

  std::string kernel() const override { return choice_.kernel; }
  std::string fallback_kernel() const override { return choice_.fallback; }
  std::string describe() const override {
    std::vector<std::string> notes;
    Launcher rehearsal(gpu_, &notes);
    choice_.run(rehearsal, {});
    return kernel() + (notes.empty() ? "" : ": ") + join(notes);
  }
  std::int64_t workspace_bytes() const override { return workspace_bytes_; }
  double gain_over_native() const override { return choice_.gain; }
  std::unique_ptr<KernelPlan> without_emulation() const override {
    return choice_.native ? std::make_unique<ChosenPlan>(gpu_, *choice_.native) : nullptr;
  }

  bool declined(Stream& stream, const std::byte* workspace) const override {
    if (!choice_.verdict_offset) return false;
    int verdict = 0;
    stream.copy(&verdict, workspace + *choice_.verdict_offset, sizeof verdict);
    stream.synchronize();
    return verdict == 0;
  }

  void enqueue(Stream& stream, std::byte* workspace) const override {
    Launcher launcher(gpu_, handle_of(stream), workspace);
    choice_.run(launcher, {});
  }

 private:
  GpuTraits gpu_;
  KernelChoice choice_;
  std::int64_t workspace_bytes_ = 0;
};

Operand operand_of(ConstMatrixView stored, bool k_major) {
  return {stored.data, stored.row_stride, static_cast<int>(k_major ? stored.rows : stored.cols),
          static_cast<int>(k_major ? stored.cols : stored.rows), k_major};
}

}  // namespace

std::optional<Operand> in_place(ConstMatrixView lines, bool k_major_only) {
  for (const bool k_major : {true, false}) {
    ConstMatrixView stored = k_major ? lines : lines.transposed();
    // The stride of a dimension of one means nothing.
    if (stored.cols == 1) stored.col_stride = 1;
    if (stored.rows == 1) stored.row_stride = round_up(stored.cols, 16);
    if (rows_aligned(stored, 16) && stored.row_stride >= stored.cols &&
        (k_major || !k_major_only)) {
      return operand_of(stored, k_major);
    }
  }
  return std::nullopt;
}

MatrixView take_matrix(Launcher& launcher, DType type, std::int64_t rows, std::int64_t cols) {
  const std::int64_t bytes = cols * size_of(type);
  const std::int64_t pitch = round_up(bytes, bytes > 128 ? 128 : 16);
  return {launcher.take(rows * pitch), type, rows, cols, pitch / size_of(type), 1};
}

Operand prepare_operand(Launcher& launcher, ConstMatrixView lines, bool k_major_only, Guard guard) {
  if (const auto operand = in_place(lines, k_major_only)) return *operand;
  const bool k_major = k_major_only || std::abs(lines.col_stride) <= std::abs(lines.row_stride);
  const ConstMatrixView stored = k_major ? lines : lines.transposed();
  const MatrixView packed = take_matrix(launcher, stored.type, stored.rows, stored.cols);
  launcher.note("an operand repacked");
  launch(launcher, ConvertOp{stored, packed}, guard);
  return operand_of(packed, k_major);
}

double repacking_cycles(const GpuTraits& gpu, const GemmOp& op, bool k_major_only) {
  double cycles = 0;
  for (const ConstMatrixView& lines : {op.a, op.b.transposed()}) {
    if (in_place(lines, k_major_only)) continue;
    const std::int64_t bytes = lines.rows * lines.cols * size_of(lines.type);
    cycles += streaming_cycles(gpu, 2 * static_cast<double>(bytes));
  }
  return cycles;
}

Output output_of(MatrixView c, const Epilogue& epilogue, Guard guard) {
  const bool simple =
      c.col_stride == 1 && epilogue.dropout == 0 && epilogue.slope == nullptr &&
      (epilogue.activation == Activation::none || epilogue.activation == Activation::relu);
  const bool aligned =
      quads_aligned(c) && is_aligned(epilogue.bias, 16) && is_aligned(epilogue.saved, 16);
  return {.c = c, .epilogue = epilogue, .simple = simple, .aligned = aligned, .guard = guard};
}

void with_splits(Launcher& launcher, const GemmOp& op, int splits, Guard guard,
                 const std::function<void(const Output&)>& multiply, float parts_scale) {
  const Output output = output_of(op.c, op.epilogue, guard);
  if (splits == 1) return multiply(output);
  const MatrixView all =
      take_matrix(launcher, accumulator_type(op.precision), op.c.rows * splits, op.c.cols);
  Output parts = output_of(all.block(0, 0, op.c.rows, op.c.cols), {}, guard);
  parts.split_stride = op.c.rows * all.row_stride;
  multiply(parts);
  finish_sums(launcher, parts, splits, output, parts_scale);
}

KernelChoice choose_tiles(const GpuTraits& gpu, const GemmOp& op, const std::string& name,
                          const std::vector<TileKernel>& kernels, const Rates& rates) {
  const Tiling tiling = choose_tiling(gpu, size_of_product(op), shapes_of(kernels), rates);
  const TileOrder order(size_of_product(op), tiling);
  const auto run = [=, kernel = kernels[tiling.shape]](Launcher& launcher, Guard guard) {
    launcher.note(tiling);
    const Operand a = prepare_operand(launcher, op.a, false, guard);
    const Operand b = prepare_operand(launcher, op.b.transposed(), false, guard);
    with_splits(launcher, op, tiling.splits, guard, [&](const Output& output) {
      launcher.launch(kernel.function, {order.count(), kernel.threads, kernel.shared_bytes},
                      {a, b, order, output});
    });
  };
  return {name, tiling.cycles + repacking_cycles(gpu, op, false), run};
}

std::unique_ptr<KernelPlan> make_plan(const GpuTraits& gpu,
                                      const std::optional<KernelChoice>& choice) {
  return choice ? std::make_unique<ChosenPlan>(gpu, *choice) : nullptr;
}

bool suits_tuned_kernels(const GemmOp& op) {
  constexpr std::int64_t longest_side = (1L << 31) - (1L << 16);
  const auto [shortest, longest] = std::minmax({op.c.rows, op.c.cols, op.a.cols});
  return op.epilogue.alpha != 0 && shortest > 0 && longest <= longest_side;
}

KernelChoice choose_for_any_size(const GpuTraits& gpu, GemmOp op, const std::string& name,
                                 const KernelChooser& chooser) {
  if (op.c.cols == 1) op.c.col_stride = 1;
  if (is_column_major(op.c) && op.epilogue.plain()) op = op.transposed();
  if (suits_tuned_kernels(op)) return chooser(gpu, op);
  if (op.epilogue.alpha == 0) op.a.cols = op.b.rows = 0;
  KernelChoice choice = choose_coalesced(gpu, op);
  if (name != "auto") choice.kernel = name;
  return choice;
}

GemmKernel table_entry(const GpuTraits& gpu, const std::string& name, const KernelChooser& chooser,
                       std::vector<Precision> precisions) {
  return {name, std::move(precisions), [=](const GemmOp& op) {
            return make_plan(gpu, choose_for_any_size(gpu, op, name, chooser));
          }};
}

std::vector<GemmKernel> portable_kernels(const GpuTraits& gpu) {
  return {table_entry(gpu, "naive", choose_naive), table_entry(gpu, "coalesced", choose_coalesced),
          table_entry(gpu, "tiled", choose_tiled),
          table_entry(gpu, "register_tiled", choose_register_tiled)};
}

}  // namespace gemmate::gpu
