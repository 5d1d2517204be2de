#include "backends/cpu/gemm/blocking.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "core/numbers.h"
#include "core/process.h"

namespace gemmate::cpu {
namespace {

struct Caches {
  std::int64_t l1;
  std::int64_t l2;
  std::int64_t resident;  // a block of B that stays in L2 beside the A and C that pass through
};

Caches find_caches() {
  // The C library answers 0 where the CPU does not tell, as on Arm.
  const auto size = [](int name, std::int64_t usual) {
    const std::int64_t bytes = sysconf(name);
    return bytes > 0 ? bytes : usual;
  };
  const std::int64_t l2 = size(_SC_LEVEL2_CACHE_SIZE, 512 << 10);
  return {size(_SC_LEVEL1_DCACHE_SIZE, 32 << 10), l2, std::min<std::int64_t>(l2 / 2, 512 << 10)};
}

const Caches& caches() {
  return per_process([] { return find_caches(); });
}

bool reads_b_as_it_lies(const GemmOp& op, const MicroKernel& kernel) {
  return kernel.reads_b_in_place && op.b.type == kernel.operand_type && op.b.col_stride == 1;
}

// Up to this many, the first strip packs B as it goes. Beyond, a loop of its own is quicker.
constexpr std::int64_t few_strips = 64;

// Picks the grid whose largest rectangle costs least, in multiply-adds for each step in depth.
void choose_grid(const GemmOp& op, const MicroKernel& kernel, int threads, Blocking& blocking) {
  // A kernel with a larger tile does more in the time that it takes to copy an element.
  const double copy_cost = static_cast<double>(kernel.tile_rows * kernel.tile_cols) / 6;
  const bool a_in_place =
      op.a.type == kernel.operand_type && op.a.col_stride == 1 && kernel.depth_grain == 1;
  const double a_cost = a_in_place ? copy_cost / 4 : copy_cost;
  // Cores that share a row of C prefetch each other's cache lines: about 80 ns a row and block.
  const double sharing_cost = 4000 / std::clamp<double>(static_cast<double>(op.a.cols), 1, 512);
  double least = std::numeric_limits<double>::infinity();
  for (int row_parts = 1; row_parts <= threads; ++row_parts) {
    const int col_parts = threads / row_parts;
    const std::int64_t tallest = ceil_div(op.c.rows, row_parts);
    const std::int64_t widest = round_up(ceil_div(op.c.cols, col_parts), kernel.tile_cols);
    const auto rows = static_cast<double>(tallest);
    const auto cols = static_cast<double>(round_up(std::min(op.c.cols, widest), kernel.lanes));
    const bool hidden = reads_b_as_it_lies(op, kernel) && tallest <= few_strips * kernel.tile_rows;
    const double cost = rows * (cols + a_cost + (col_parts > 1 ? sharing_cost : 0)) +
                        cols * (hidden ? copy_cost / 2 : copy_cost);
    if (cost >= least) continue;
    least = cost;
    blocking.row_parts = row_parts;
    blocking.col_parts = col_parts;
  }
}

// One thread's share of a product.
struct Share {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t depth;
  std::int64_t element;  // bytes
};

bool b_is_in_memory(const Share& share) {
  return share.depth * share.cols * share.element > 4 * caches().l2;
}

// A loop of its own reads short rows of B from memory as one stream; tiles would hop between them.
bool is_one_stream(const GemmOp& op, const Share& share) {
  return b_is_in_memory(share) && op.b.col_stride == 1 &&
         std::abs(op.b.row_stride) * share.element <= 2048;
}

bool should_pack_a(const GemmOp& op, const MicroKernel& kernel, const Share& share) {
  if ((op.a.type != kernel.operand_type && !kernel.widens_a) || kernel.depth_grain > 1) return true;
  // Rows of a large A lie on many pages, and often in the same cache sets. A copy pays once many
  // blocks of B pass over it, but only with narrow tiles, which read A most often.
  if (op.a.col_stride == 1) {
    return share.rows * share.depth * share.element > 4 * caches().l2 &&
           share.cols >= 48 * kernel.tile_cols && kernel.tile_cols * share.element <= 64;
  }
  // Read in place, a column-major strip takes a cache line for each step in depth.
  const bool stays_in_l1 =
      share.depth * 64 <= caches().l1 / 2 && op.a.col_stride * share.element % 1024 != 0;
  return op.a.row_stride != 1 || !stays_in_l1 || share.cols > 2 * kernel.tile_cols;
}

Packing choose_b_packing(const GemmOp& op, const MicroKernel& kernel, const Share& share) {
  if (!reads_b_as_it_lies(op, kernel)) return Packing::before;
  const bool in_l1 = share.depth * std::abs(op.b.row_stride) * share.element <= caches().l1;
  const bool used_once = share.rows <= kernel.tile_rows;
  if (in_l1 || used_once) return Packing::none;
  return is_one_stream(op, share) || share.rows > few_strips * kernel.tile_rows ? Packing::before
                                                                                : Packing::during;
}

void choose_block_of_b(const GemmOp& op, const MicroKernel& kernel, const Share& share,
                       Blocking& blocking) {
  if (kernel.is_bound_by_memory) {
    // The largest block that leaves room for the A and C that pass through, and about square.
    const std::int64_t elements = caches().l2 / 2 / share.element;
    const auto side = static_cast<std::int64_t>(std::sqrt(elements));
    blocking.depth = even_block(share.depth, side + side / 16, kernel.depth_grain);
    blocking.cols = even_block(share.cols, elements / blocking.depth, kernel.tile_cols);
    return;
  }
  const std::int64_t strips = ceil_div(share.rows, kernel.tile_rows);
  const bool from_memory = b_is_in_memory(share);
  // The strip of A and one panel of B are a little over L1: deeper blocks write C less often.
  const std::int64_t panel_cols = std::min(op.c.cols, kernel.tile_cols);
  std::int64_t depth = 3 * caches().l1 / 2 / ((kernel.tile_rows + panel_cols) * share.element);
  // Wide tiles make those blocks shallow, so that a large C would cross memory too often.
  const bool large_c = share.rows * share.cols * share.element > caches().l2;
  if (large_c && panel_cols * share.element >= 256) depth *= 2;
  // Read in place from memory, B has few enough rows for the hardware's prefetcher to follow each.
  if (blocking.pack_b == Packing::none && from_memory && panel_cols == kernel.tile_cols) depth = 8;
  blocking.depth = even_block(
      share.depth, depth, std::max(kernel.depth_grain, std::max<std::int64_t>(kernel.lanes, 8)));
  blocking.cols = even_block(share.cols, caches().resident / (blocking.depth * share.element),
                             kernel.tile_cols);

  // A stream is fetched while the block before it is used. Deep blocks read A in longer runs.
  if (blocking.pack_b == Packing::before && reads_b_as_it_lies(op, kernel) &&
      strips <= few_strips && is_one_stream(op, share) && op.b.row_stride <= blocking.cols) {
    const std::int64_t room = caches().resident / 2 / (blocking.cols * share.element);
    blocking.depth = even_block(share.depth, std::clamp(room, depth, 2 * depth),
                                std::max<std::int64_t>(kernel.depth_grain, 16));
    blocking.prefetch_b = true;
    return;
  }

  // With few strips, fetching B takes as long as the arithmetic, so the two must overlap. Blocks
  // are then flat, with about as many rows as they have tiles: each tile fetches one row.
  blocking.prefetch_b = blocking.pack_b == Packing::during && from_memory && strips <= 8 &&
                        op.b.cols >= 16 * kernel.tile_cols;
  if (blocking.prefetch_b) {
    blocking.depth = even_block(share.depth, 64, 8);
    blocking.cols = kernel.tile_cols * ceil_div(blocking.depth, std::min<std::int64_t>(strips, 4));
  }
}

}  // namespace

std::int64_t l1_bytes() { return caches().l1; }

std::int64_t resident_bytes() { return caches().resident; }

bool fusable(const GemmOp& op) {
  const Epilogue& epilogue = op.epilogue;
  return op.c.type == accumulator_type(op.precision) && op.c.col_stride == 1 &&
         (epilogue.activation == Activation::none || epilogue.activation == Activation::relu) &&
         epilogue.dropout == 0 && epilogue.slope == nullptr && epilogue.gate != Gate::multiply &&
         epilogue.saved != op.c.data;
}

std::int64_t padded_stride(std::int64_t cols, DType type) {
  constexpr std::int64_t cache_line = 64;
  return (ceil_div(cols * size_of(type), cache_line) | 1) * cache_line / size_of(type);
}

std::int64_t strip_rows(std::int64_t left, std::int64_t tile_rows) {
  if (left <= tile_rows) return left;
  return left < 2 * tile_rows ? (left + 1) / 2 : tile_rows;
}

std::int64_t even_block(std::int64_t total, std::int64_t most, std::int64_t grain) {
  if (total <= most) return round_up(std::max<std::int64_t>(total, 1), grain);
  return round_up(ceil_div(total, ceil_div(total, std::max(most, grain))), grain);
}

const MicroKernel& choose_kernel(const GemmOp& op, const MicroKernel& kernel) {
  const std::int64_t n = op.c.cols;
  const std::int64_t k = op.a.cols;
  if (kernel.narrow == nullptr || n > kernel.narrow->tile_cols || op.a.col_stride != 1) {
    return kernel;
  }
  // In vector operations for each row. Adding up a vector's lanes costs about three, and a tile
  // that is one vector wide waits on its own sums.
  const std::int64_t by_dots = n * (ceil_div(k, kernel.lanes) + 3);
  const std::int64_t by_tiles = n > kernel.lanes ? 2 * k : 4 * k / 3;
  return 4 * by_dots < 3 * by_tiles ? *kernel.narrow : kernel;
}

Blocking choose_blocking(const GemmOp& op, const MicroKernel& kernel, int threads) {
  Blocking blocking;
  blocking.fused = fusable(op);
  if (threads > 1) choose_grid(op, kernel, threads, blocking);
  const Share share = {ceil_div(op.c.rows, blocking.row_parts),
                       round_up(ceil_div(op.c.cols, blocking.col_parts), kernel.tile_cols),
                       op.a.cols, size_of(kernel.operand_type)};

  blocking.pack_a = should_pack_a(op, kernel, share);
  blocking.pack_b = choose_b_packing(op, kernel, share);
  choose_block_of_b(op, kernel, share, blocking);
  // These bound the workspace.
  const bool tall = blocking.fused || kernel.is_bound_by_memory;
  blocking.rows = even_block(share.rows, tall ? 2048 : 1024, kernel.tile_rows);
  blocking.chunk_cols = even_block(share.cols, blocking.fused ? share.cols : 1024, blocking.cols);
  if (kernel.is_bound_by_memory) {
    blocking.prefetch_a = true;
    blocking.prefetch_c = blocking.fused || share.depth > blocking.depth;
    return blocking;
  }
  blocking.prefetch_a = !blocking.prefetch_b && kernel.depth_grain == 1 &&
                        (blocking.pack_a || op.a.col_stride == 1) &&
                        blocking.rows * blocking.depth * share.element > caches().resident;
  blocking.prefetch_c =
      share.rows * share.cols * share.element > caches().l2 / 2 && !blocking.prefetch_b;
  return blocking;
}

}  // namespace gemmate::cpu
