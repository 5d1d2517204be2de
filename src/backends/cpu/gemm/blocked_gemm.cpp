#include "backends/cpu/gemm/blocked_gemm.h"

#include <algorithm>

#include "core/numbers.h"
#include "core/text.h"
#include "core/views.h"

namespace gemmate::cpu {
namespace {

// A is packed this many rows at a time, just before they are needed, so they are still in cache.
constexpr std::int64_t packing_rows = 96;

// A C of few columns would leave most lanes empty, and a column-major A would have to be packed.
bool is_better_transposed(const ConstMatrixView& a, const ConstMatrixView& c) {
  return is_column_major(a) && c.cols <= 16 && c.rows >= std::max<std::int64_t>(32, 3 * c.cols) &&
         a.cols >= 4 * c.cols;
}

// Vectors run along rows, so a column-major product is computed as its transpose. If C is thin, the
// large operand decides, since it then need not be packed. Pairs always are.
bool should_transpose(const GemmOp& op, const MicroKernel& kernel) {
  if (!op.epilogue.plain()) return false;
  if (kernel.depth_grain > 1) return is_column_major(op.c);
  if (op.c.rows == 1 && op.c.cols > 1) return is_column_major(op.b);
  if (op.c.cols == 1 && op.c.rows > 1) return is_column_major(op.a);
  return is_column_major(op.c) ? !is_better_transposed(op.b.transposed(), op.c.transposed())
                               : is_better_transposed(op.a, op.c);
}

GemmOp normalised(GemmOp op, bool transposed) {
  if (transposed) op = op.transposed();
  if (op.c.cols == 1) op.c.col_stride = 1;
  if (op.epilogue.alpha == 0 || op.a.cols == 0) {
    op.a = {nullptr, op.a.type, op.c.rows, 0, 0, 0};
    op.b = {nullptr, op.b.type, 0, op.c.cols, 0, 0};
  }
  return op;
}

const void* advanced(const void* data, std::int64_t bytes) {
  return data != nullptr ? static_cast<const std::byte*>(data) + bytes : nullptr;
}

}  // namespace

Strip::Ending ending_of(const GemmOp& op, bool fused, std::int64_t row, std::int64_t col,
                        bool first, bool last) {
  const Epilogue& epilogue = op.epilogue;
  if (!fused) return {.beta = first ? 0.0 : 1.0};
  Strip::Ending ending = {.alpha = epilogue.alpha, .beta = first ? epilogue.beta : 1.0};
  if (!last) return ending;
  const std::int64_t element = size_of(op.c.type);
  ending.bias = advanced(epilogue.bias, col * element);
  ending.relu = epilogue.activation == Activation::relu;
  if (epilogue.gate == Gate::none) return ending;
  ending.saved = advanced(epilogue.saved, (row * op.c.row_stride + col) * element);
  ending.gate_scale = epilogue.gate_scale;
  return ending;
}

BlockedGemm::BlockedGemm(const GemmOp& op, const MicroKernel& kernel, int threads)
    : transposed_(should_transpose(op, kernel)),
      op_(normalised(op, transposed_)),
      kernel_(choose_kernel(op_, kernel)) {
  if (op_.c.empty()) return;
  blocking_ = choose_blocking(op_, kernel_, threads);
  const std::int64_t element = size_of(kernel_.operand_type);
  const DType real = accumulator_type(op_.precision);
  a_stride_ = padded_stride(blocking_.depth, kernel_.operand_type);
  sums_stride_ = padded_stride(blocking_.chunk_cols, real);
  const std::int64_t sums_rows = op_.a.cols > blocking_.depth ? blocking_.rows : kernel_.tile_rows;
  const bool packs_b = blocking_.pack_b != Packing::none || op_.b.cols % kernel_.lanes != 0;
  a_offset_ = packs_b ? blocking_.depth * blocking_.cols * element : 0;
  // A kernel may read a whole tile's rows of packed A, whatever the height of the last strip.
  const std::int64_t a_rows = blocking_.pack_a ? blocking_.rows + kernel_.tile_rows : 0;
  sums_offset_ = a_offset_ + a_rows * a_stride_ * element;
  part_bytes_ = sums_offset_ + (blocking_.fused ? 0 : sums_rows * sums_stride_ * size_of(real));
}

bool BlockedGemm::worth_threads() const {
  constexpr double least_multiply_adds = 1e5;
  const auto elements = static_cast<double>(op_.c.rows * round_up(op_.c.cols, kernel_.lanes));
  return blocking_.parts() > 1 &&
         elements * static_cast<double>(op_.a.cols + 4) > least_multiply_adds;
}

std::string BlockedGemm::describe() const {
  return concat(kernel_.tile_rows, "x", kernel_.tile_cols, " tiles, ", blocking_.depth, "x",
                blocking_.cols, " blocks of B ",
                blocking_.pack_b != Packing::none ? "packed" : "in place", ", A ",
                blocking_.pack_a ? "packed" : "in place", ", ", blocking_.row_parts, "x",
                blocking_.col_parts, " threads");
}

void BlockedGemm::run(const Team& team, std::byte* workspace) const {
  for (int part = team.index; part < blocking_.parts(); part += team.size) {
    run_part(part, workspace + team.index * part_bytes_);
  }
}

void BlockedGemm::run_part(int part, std::byte* workspace) const {
  if (op_.c.empty()) return;
  const Range rows = split(op_.c.rows, 1, part / blocking_.col_parts, blocking_.row_parts);
  const Range cols =
      split(op_.c.cols, kernel_.tile_cols, part % blocking_.col_parts, blocking_.col_parts);
  for (std::int64_t row = rows.first; row < rows.end(); row += blocking_.rows) {
    for (std::int64_t col = cols.first; col < cols.end(); col += blocking_.chunk_cols) {
      multiply_chunk({row, std::min(blocking_.rows, rows.end() - row)},
                     {col, std::min(blocking_.chunk_cols, cols.end() - col)}, workspace);
    }
  }
}

void BlockedGemm::multiply_chunk(Range rows, Range cols, std::byte* workspace) const {
  const std::int64_t k = op_.a.cols;
  // Tiles read whole vectors of B, so a ragged edge must be packed first. Where that would spoil
  // a cheaper way for a whole block, the edge is a block of its own.
  const bool ragged = blocking_.pack_b != Packing::before && cols.count % kernel_.lanes != 0;
  const std::int64_t edge = cols.end() - (ragged ? cols.count % kernel_.tile_cols : 0);
  // With no depth at all, one pass still applies the epilogue.
  for (std::int64_t first = 0; first == 0 || first < k; first += blocking_.depth) {
    Block block = {rows, {cols.first, 0}, {first, std::min(blocking_.depth, k - first)}, cols};
    while (block.cols.end() < cols.end()) {
      const std::int64_t col = block.cols.end();
      block.cols = {col, std::min(blocking_.cols, cols.end() - col)};
      block.pack_b = blocking_.pack_b;
      if (block.cols.end() > edge) {
        const bool alone = blocking_.prefetch_b || blocking_.pack_b == Packing::none;
        if (alone && col < edge) {
          block.cols.count = edge - col;
        } else {
          block.pack_b = Packing::before;
        }
      }
      if (block.pack_b == Packing::during && rows.count < kernel_.tile_rows)
        block.pack_b = Packing::before;
      multiply_block(block, workspace);
    }
  }
}

Strip::Lookahead BlockedGemm::lookahead_of(const Block& block) const {
  if (!blocking_.prefetch_b) return {.c = blocking_.prefetch_c};
  const bool wraps = block.cols.end() == block.chunk_cols.end();
  const std::int64_t col = wraps ? block.chunk_cols.first : block.cols.end();
  const std::int64_t top = wraps ? block.depth.end() : block.depth.first;
  const std::int64_t element = size_of(op_.b.type);
  if (blocking_.pack_b == Packing::before) {  // B is one stream, of which each tile fetches a piece
    const std::int64_t tiles = ceil_div(block.rows.count, kernel_.tile_rows) *
                               ceil_div(block.cols.count, kernel_.tile_cols);
    const std::int64_t rows = std::min(blocking_.depth, op_.a.cols - top);
    const std::int64_t bytes = rows * op_.b.row_stride * element / tiles;
    return {op_.b.block(top, col, 0, 0).data, bytes > 0 ? tiles : 0, bytes, bytes};
  }
  return {.first = op_.b.block(top, col, 0, 0).data,
          .runs = std::min(blocking_.depth, op_.a.cols - top),
          .run_bytes = std::min(blocking_.cols, block.chunk_cols.end() - col) * element,
          .stride_bytes = op_.b.row_stride * element};
}

void BlockedGemm::multiply_block(const Block& block, std::byte* workspace) const {
  const auto [rows, cols, depth, chunk_cols, pack_b] = block;
  const bool finishes = !blocking_.fused && depth.end() == op_.a.cols;
  const ConstMatrixView b = op_.b.block(depth.first, cols.first, depth.count, cols.count);
  const ConstMatrixView source = op_.a.block(rows.first, depth.first, rows.count, depth.count);
  const MatrixView packed = {workspace + a_offset_, kernel_.operand_type, rows.count, depth.count,
                             a_stride_};
  const ConstMatrixView a = blocking_.pack_a ? packed : source;
  // Sums that are finished at once need only one strip's room.
  const bool transient = finishes && depth.first == 0;
  const MatrixView sums = {workspace + sums_offset_, accumulator_type(op_.precision), rows.count,
                           chunk_cols.count, sums_stride_};
  const MatrixView c = blocking_.fused
                           ? op_.c.block(rows.first, cols.first, rows.count, cols.count)
                           : sums.block(0, cols.first - chunk_cols.first, rows.count, cols.count);
  const std::int64_t a_row_bytes = a.row_stride * size_of(a.type);
  const std::int64_t c_row_bytes = transient ? 0 : c.row_stride * size_of(c.type);

  Strip strip = {.cols = cols.count,
                 .depth = depth.count,
                 .a = a.data,
                 .a_row_stride = a.row_stride,
                 .a_col_stride = a.col_stride,
                 .a_type = a.type,
                 .b = b.data,
                 .b_row_stride = b.row_stride,
                 .b_panel_stride = kernel_.tile_cols,
                 .b_copy = pack_b == Packing::during ? workspace : nullptr,
                 .c = c.data,
                 .c_row_stride = c.row_stride,
                 .ahead = lookahead_of(block),
                 .ending = ending_of(op_, blocking_.fused, rows.first, cols.first, depth.first == 0,
                                     depth.end() == op_.a.cols)};
  const auto use_packed_b = [&] {
    strip.b = workspace;
    strip.b_copy = nullptr;
    strip.b_row_stride = kernel_.tile_cols;
    strip.b_panel_stride =
        kernel_.tile_cols *
        (kernel_.depth_grain > 1 ? round_up(strip.depth, kernel_.depth_grain) : strip.depth);
  };
  if (pack_b == Packing::before) {
    kernel_.pack_b(b, workspace, kernel_.tile_cols);
    use_packed_b();
  }

  std::int64_t packed_rows = blocking_.pack_a && cols.first == chunk_cols.first ? 0 : rows.count;
  for (std::int64_t row = 0; row < rows.count; row += strip.rows) {
    strip.rows = strip.b_copy != nullptr ? kernel_.tile_rows
                                         : strip_rows(rows.count - row, kernel_.tile_rows);
    if (row + strip.rows > packed_rows) {
      const std::int64_t count = std::min(
          kernel_.is_bound_by_memory ? kernel_.tile_rows : packing_rows, rows.count - packed_rows);
      kernel_.pack_a(source.block(packed_rows, 0, count, depth.count),
                     packed.block(packed_rows, 0, count, depth.count).data, a_stride_);
      packed_rows += count;
    }
    if (blocking_.prefetch_a && strip.b_copy == nullptr) {
      const std::int64_t next = row + strip.rows;
      const bool unpacked =
          kernel_.is_bound_by_memory && next >= packed_rows && source.col_stride == 1;
      const ConstMatrixView& from = unpacked ? source : a;
      strip.ahead.stride_bytes = from.row_stride * size_of(from.type);
      strip.ahead.first = advanced(from.data, next * strip.ahead.stride_bytes);
      strip.ahead.runs = std::min(strip.rows, (unpacked ? rows.count : packed_rows) - next);
      strip.ahead.run_bytes = depth.count * size_of(from.type);
    }
    kernel_.multiply(strip);
    if (finishes) {
      kernel_.finish(op_, {strip.c, c.type, strip.rows, c.cols, c.row_stride}, rows.first + row,
                     cols.first);
    }

    if (strip.b_copy != nullptr) use_packed_b();
    strip.a = advanced(strip.a, strip.rows * a_row_bytes);
    strip.c = static_cast<std::byte*>(strip.c) + strip.rows * c_row_bytes;
    strip.ending.saved = advanced(strip.ending.saved, strip.rows * c_row_bytes);
    if (blocking_.prefetch_b && strip.ahead.runs > 0) {
      const std::int64_t tiles = ceil_div(cols.count, kernel_.tile_cols);
      strip.ahead.first = advanced(strip.ahead.first, tiles * strip.ahead.stride_bytes);
      strip.ahead.runs -= tiles;
    }
  }
}

}  // namespace gemmate::cpu
