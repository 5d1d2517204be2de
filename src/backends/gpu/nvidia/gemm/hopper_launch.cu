#include "backends/gpu/nvidia/gemm/hopper_launch.cuh"

#include <array>
#include <climits>
#include <numeric>

#include "backends/gpu/nvidia/gemm/split/split.h"
#include "gemmate/error.h"

namespace gemmate::gpu {
namespace {

Tiling transposed(Tiling tiling) {
  std::swap(tiling.tile.rows, tiling.tile.cols);
  std::swap(tiling.cluster_rows, tiling.cluster_cols);
  return tiling;
}

/// Repacked and split operands never do.
bool straddles_sectors(const GemmOp& op) {
  const auto straddles = [&](ConstMatrixView lines) {
    const bool turned = lines.col_stride != 1 && op.precision != Precision::tf32;
    const ConstMatrixView stored = turned ? lines.transposed() : lines;
    return rows_aligned(stored, 16) && !rows_aligned(stored, 32);
  };
  return op.precision != Precision::f32 && (straddles(op.a) || straddles(op.b.transposed()));
}

CUtensorMap map_of(const Operand& operand, Precision precision, int box_rows, unsigned row_bytes) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      find_function("libcuda.so.1", "cuTensorMapEncodeTiled"));
  const auto [type, size] =
      precision == Precision::f64    ? std::pair(CU_TENSOR_MAP_DATA_TYPE_FLOAT64, 8U)
      : precision == Precision::tf32 ? std::pair(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 4U)
                                     : std::pair(CU_TENSOR_MAP_DATA_TYPE_UINT16, 2U);
  std::array<cuuint64_t, 2> extents = {static_cast<cuuint64_t>(operand.depth),
                                       static_cast<cuuint64_t>(operand.lines)};
  if (!operand.k_major) std::swap(extents[0], extents[1]);
  const cuuint64_t pitch = operand.stride * size;
  const std::array<cuuint32_t, 2> box = {row_bytes / size, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> dense = {1, 1};
  CUtensorMap map;
  // TMA rounds f32 to tf32 on the way. Promotion to wider L2 requests gains
  // nothing, and costs up to a fifth where rows do not start on cache lines.
  if (encode == nullptr ||
      encode(&map, type, 2, const_cast<void*>(operand.data), extents.data(), &pitch, box.data(),
             dense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw RunError(concat("cuda failed to describe a matrix of ", extents[1], " x ", extents[0]));
  }
  return map;
}

CUtensorMap map_of(const Patches& patches, int box_rows) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeIm2col)>(
      find_function("libcuda.so.1", "cuTensorMapEncodeIm2col"));
  const auto& [image, down, across, channels, rows, cols] = patches;
  const auto height = static_cast<cuuint64_t>(down.size);
  const auto width = static_cast<cuuint64_t>(across.size);
  const std::array<cuuint64_t, 4> extents = {static_cast<cuuint64_t>(image.cols), width, height,
                                             image.rows / height / width};
  const cuuint64_t pitch = image.row_stride * 2;
  const std::array<cuuint64_t, 3> pitches = {pitch, pitch * width, pitch * width * height};
  // The corners bound the patches' origins, and count from the first and the last pixel.
  const std::array lower = {-across.padding, -down.padding};
  const std::array upper = {across.padding + 1 - across.kernel.value(),
                            down.padding + 1 - down.kernel.value()};
  const std::array<cuuint32_t, 4> strides = {1, static_cast<cuuint32_t>(across.stride),
                                             static_cast<cuuint32_t>(down.stride), 1};
  CUtensorMap map;
  if (encode == nullptr ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(image.data), extents.data(),
             pitches.data(), lower.data(), upper.data(), 64, box_rows, strides.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw RunError(concat("cuda failed to describe images of ", height, " x ", width));
  }
  return map;
}

/// `part_lines` is how much of a tile one block loads.
HopperOperand boxes_of(bool k_major, int part_lines, int depth) {
  const int box_rows = k_major ? part_lines : std::gcd(part_lines, depth);
  return {part_lines / box_rows, box_rows, k_major};
}

/// `side` is 0 for A and 1 for B.
void describe(HopperProduct& product, int side, const PlanarOperand& operand, Precision precision,
              const TileShape& tile) {
  HopperOperand& boxes = side == 0 ? product.a : product.b;
  const Operand& first = operand.planes.front();
  const int tile_lines = side == 0 ? tile.rows : tile.cols;
  const int element_bytes = 128 / tile.depth;
  const bool shared = (side == 0 ? product.cluster_cols : product.cluster_rows) > 1;
  // A tile that is larger than the matrix cannot move inwards, so its box is cut short. The rest of
  // its stage holds anything, and gives sums that are not stored.
  int lines = tile_lines;
  if (!shared && first.k_major && first.lines < tile_lines) {
    lines = boxes.box_rows = first.lines;
  } else if (!shared && !first.k_major && first.lines < std::min(tile_lines, tile.depth)) {
    lines = static_cast<int>(round_up(first.lines, 16 / element_bytes));
    boxes.boxes = tile.depth / boxes.box_rows;
  }
  product.step_bytes -= (tile_lines - lines) * 128 * static_cast<int>(operand.planes.size());
  product.largest[side] = operand.largest;

  // TMA spaces the rows of a narrow box as widely as the swizzle.
  const auto map = [&](const Operand& plane, int box_lines) {
    return map_of(plane, precision, boxes.box_rows,
                  first.k_major ? 128 : box_lines * element_bytes);
  };
  CUtensorMap* maps = product.maps[side];
  for (const Operand& plane : operand.planes) *maps++ = map(plane, std::min(lines, tile.depth));
  if (!first.k_major && tile_lines % tile.depth != 0)
    *maps = map(first, (lines - 1) % tile.depth + 1);
}

/// All but A's maps.
HopperProduct product_of(const GemmOp& op, const Tiling& tiling, bool a_k_major,
                         const PlanarOperand& b, const Output& output) {
  const TileShape& tile = tiling.tile;
  const bool b_k_major = b.planes.front().k_major;
  // A B that does not run along k comes in whole boxes.
  const auto lines = static_cast<int>(round_up(tile.cols, b_k_major ? 1 : tile.depth));
  HopperProduct product = {
      .a = boxes_of(a_k_major, tile.rows / tiling.cluster_cols, tile.depth),
      .b = boxes_of(b_k_major, lines / tiling.cluster_rows, tile.depth),
      .order = TileOrder(size_of_product(op), tiling),
      .cluster_rows = tiling.cluster_rows,
      .cluster_cols = tiling.cluster_cols,
      .step_bytes = (tile.rows + tile.cols) * 128 * static_cast<int>(b.planes.size()),
      .depth = static_cast<int>(op.a.cols),
      .last_origin = {INT_MAX, INT_MAX},
      .paired = tiling.paired,
      .deferred = DeferredOutput(output),
      .output = output};
  product.deferred.transposed = tile.transposed;
  describe(product, 1, b, op.precision, tile);
  return product;
}

}  // namespace

Tiling hopper_tiling(const GpuTraits& gpu, const GemmOp& op, std::span<const TileShape> shapes,
                     int planes, double repeats_in_a, double split_penalty) {
  const int products = op.precision == Precision::tf32 ? 2 : planes * (planes + 1) / 2;
  const int operand_bytes = op.precision == Precision::tf32 ? 4 : 2 * planes;
  const bool narrow = op.precision != Precision::tf32;
  return choose_tiling(gpu, size_of_product(op), shapes,
                       {.products_per_cycle = 2048.0 / products,
                        .operand_bytes = operand_bytes,
                        .sum_bytes = 4,
                        .clusters = true,
                        .straddles = straddles_sectors(op),
                        .repeats_in_a = repeats_in_a,
                        .a_across_k = narrow && op.a.col_stride != 1,
                        .b_across_k = narrow && op.b.row_stride != 1,
                        .split_penalty = split_penalty});
}

HopperProduct hopper_product(const GemmOp& op, const Tiling& tiling, const PlanarOperand& a,
                             const PlanarOperand& b, const Output& output) {
  HopperProduct product = product_of(op, tiling, a.planes.front().k_major, b, output);
  describe(product, 0, a, op.precision, tiling.tile);
  return product;
}

HopperPatchProduct hopper_product(const PatchGemm& gemm, const Tiling& tiling, const Operand& b,
                                  const Output& output) {
  HopperProduct product = product_of(gemm.op, tiling, !gemm.transposed, {{b}}, output);
  product.maps[0][0] = map_of(gemm.patches, product.a.box_rows);
  return {product, gemm.patches};
}

HopperProduct with_inner_tiles(HopperProduct product, const GemmOp& op, const TileShape& tile) {
  const auto last = [](std::int64_t lines, int side, int grain) {
    return static_cast<int>(std::max<std::int64_t>(round_up(lines, grain) - side, 0));
  };
  // They move by whole patches' columns and whole warps' rows.
  product.last_origin = {last(op.c.cols, tile.cols, std::gcd(tile.cols, 32)),
                         last(op.c.rows, tile.rows, 16)};
  return product;
}

Grid hopper_grid(const GpuTraits& gpu, const HopperProduct& product, int threads,
                 int shared_bytes) {
  if (product.paired) return {product.order.count(), threads, shared_bytes, 2};
  // No more clusters than give the fewest waves, which then line up with the order's bands.
  const int cluster = product.cluster_rows * product.cluster_cols;
  const std::int64_t waves = ceil_div(product.order.count(), gpu.multiprocessors / cluster);
  return {ceil_div(product.order.count(), waves) * cluster, threads, shared_bytes, cluster};
}

void launch_hopper(Launcher& launcher, const HopperKernel& kernel, const GemmOp& op,
                   const Tiling& tiling, const PlanarOperand& a, const PlanarOperand& b,
                   Guard guard) {
  launcher.note(tiling);
  const bool turns = tiling.tile.transposed;
  const GemmOp done = turns ? op.transposed() : op;
  const Tiling cut = turns ? transposed(tiling) : tiling;
  with_splits(
      launcher, op, tiling.paired ? 1 : tiling.splits, guard,
      [&](const Output& output) {
        HopperProduct product = hopper_product(done, cut, turns ? b : a, turns ? a : b, output);
        // A step in f64 is long enough to hide rows outside the matrix.
        if (op.precision != Precision::f64) product = with_inner_tiles(product, done, cut.tile);
        launcher.launch(kernel.function,
                        hopper_grid(launcher.gpu(), product, kernel.threads, kernel.shared_bytes),
                        product);
      },
      scale_of_parts(static_cast<int>(a.planes.size())));
}

KernelChoice hopper_choice(const GpuTraits& gpu, const GemmOp& op, const HopperKernel& kernel,
                           const Tiling& tiling) {
  const bool k_major_only = op.precision == Precision::tf32;
  return {"hopper", tiling.cycles + repacking_cycles(gpu, op, k_major_only),
          [=](Launcher& launcher, Guard guard) {
            const Operand a = prepare_operand(launcher, op.a, k_major_only, guard);
            const Operand b = prepare_operand(launcher, op.b.transposed(), k_major_only, guard);
            launch_hopper(launcher, kernel, op, tiling, {{a}}, {{b}}, guard);
          }};
}

}  // namespace gemmate::gpu
