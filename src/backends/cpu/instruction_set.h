#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cpu/fusions/pooled_kernel.h"
#include "backends/cpu/gemm/sparse_kernel.h"
#include "backends/cpu/layers/layer_loops.h"
#include "ops/descriptors.h"

namespace gemmate::cpu {

/// A row of tiles: C = gate(relu(alpha A B + beta C + bias)), with at most a tile's rows.
/// C has the accumulator type and a column stride of 1. Strides count elements.
struct Strip {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t depth = 0;

  const void* a = nullptr;
  std::int64_t a_row_stride = 0;
  std::int64_t a_col_stride = 0;
  DType a_type = DType::f32;  ///< only for a kernel that `widens_a`

  /// Panels of a tile's width, whose rows can be read up to a whole number of vectors.
  const void* b = nullptr;
  std::int64_t b_row_stride = 0;
  std::int64_t b_panel_stride = 0;
  /// If not null, B is also packed to here as it is read. The strip must be a whole tile high.
  void* b_copy = nullptr;

  void* c = nullptr;
  std::int64_t c_row_stride = 0;

  /// Memory that a later strip will read: while it works, each tile fetches one run of it.
  struct Lookahead {
    const void* first = nullptr;
    std::int64_t runs = 0;
    std::int64_t run_bytes = 0;
    std::int64_t stride_bytes = 0;
    bool c = false;  ///< each tile also fetches its own part of C
  } ahead;

  struct Ending {
    double alpha = 1;
    double beta = 0;
    const void* bias = nullptr;
    bool relu = false;
    const void* saved = nullptr;  ///< if not null, Gate::positive applies
    double gate_scale = 1;

    [[gnu::always_inline]] bool only_sums() const {
      return alpha == 1 && (beta == 0 || beta == 1) && bias == nullptr && !relu && saved == nullptr;
    }
  } ending;
};

/// Copies a block into row-major panels of `width` columns, one after the other.
using PackFunction = void (*)(const ConstMatrixView& from, void* to, std::int64_t width);

/// All that the blocked loop nest needs to know of an instruction set, for one type.
struct MicroKernel {
  std::int64_t tile_rows = 0;
  std::int64_t tile_cols = 0;
  std::int64_t lanes = 0;
  std::int64_t depth_grain = 1;     ///< above 1, both operands must be packed, and padded to this
  DType operand_type = DType::f32;  ///< what `multiply` reads, and packing writes
  PackFunction pack_a = nullptr;
  PackFunction pack_b = nullptr;
  void (*multiply)(const Strip& strip) = nullptr;
  /// Applies any epilogue to the sums for the block of C at (row, col). Overwrites the sums.
  void (*finish)(const GemmOp& op, const MatrixView& sums, std::int64_t row,
                 std::int64_t col) = nullptr;
  /// For a row-major A and at most `narrow->tile_cols` columns.
  const MicroKernel* narrow = nullptr;
  bool reads_b_in_place = false;
  bool widens_a = false;  ///< it reads a 16-bit A as it lies
  /// So fast that whatever comes from beyond L2 holds it up, as a matrix unit is.
  bool is_bound_by_memory = false;
  /// For measuring the peak; see simd/peak.h. Null if the tiles use other units.
  std::int64_t (*multiply_add_in_registers)(std::int64_t rounds) = nullptr;
};

/// The loops that are compiled once for each instruction set. Each runs on the calling thread.
struct InstructionSet {
  const char* name = nullptr;
  MicroKernel f32;
  MicroKernel f64;
  const MicroKernel* bf16 = nullptr;  ///< without one, bf16 is widened to f32
  void (*convert)(const ConvertOp& op) = nullptr;
  void (*gather)(const GatherOp& op) = nullptr;
  LossTotals (*loss)(const LossOp& op) = nullptr;
  void (*column_sum)(const ColumnSumOp& op) = nullptr;
  void (*optimize)(const OptimizerOp& op, std::int64_t first, std::int64_t count) = nullptr;
  SparseKernel sparse;
  TermLoops terms;
  struct {
    LayerLoops f64, f32, bf16, f16;
  } layer_loops;

  const MicroKernel& kernel(Precision precision) const {
    if (precision == Precision::bf16 && bf16 != nullptr) return *bf16;
    return precision == Precision::f64 ? f64 : f32;
  }
};

extern const InstructionSet portable;
extern const InstructionSet avx2;
extern const InstructionSet avx512;
// Kernels for bf16 alone, which extend `avx512`. They read denormals as zero.
extern const MicroKernel avx512bf16_kernel;
extern const MicroKernel amx_kernel;

/// Those that this CPU runs, from the plainest up to the one that GEMMATE_CPU_ISA names.
/// Throws InputError if that is none of them.
std::span<const InstructionSet* const> instruction_sets();

/// The one of those that "auto" takes for a product in `precision`.
const InstructionSet& best_set(Precision precision);
/// The same for one product, whose shape is known.
const InstructionSet& best_set(const GemmOp& op);

/// The best set's, for elements of `type`.
const LayerLoops& layer_loops(DType type);

}  // namespace gemmate::cpu
