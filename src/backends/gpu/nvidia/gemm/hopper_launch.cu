#include "backends/gpu/nvidia/gemm/hopper_launch.cuh"

#include <array>
#include <numeric>

#include "backends/gpu/nvidia/gemm/deferred_store.cuh"
#include "backends/gpu/nvidia/gemm/split/split.h"
#include "gemmate/error.h"

namespace gemmate::gpu {
namespace {

/// Repacked and split operands never do.
bool straddles_sectors(const GemmOp& op) {
  const auto straddles = [&](ConstMatrixView lines) {
    const bool turned = lines.col_stride != 1 && op.precision != Precision::tf32;
    const ConstMatrixView stored = turned ? lines.transposed() : lines;
    return rows_aligned(stored, 16) && !rows_aligned(stored, 32);
  };
  return op.precision != Precision::f32 && (straddles(op.a) || straddles(op.b.transposed()));
}

CUtensorMap map_of(const Operand& operand, Precision precision, int box_rows) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      find_function("libcuda.so.1", "cuTensorMapEncodeTiled"));
  const bool tf32 = precision == Precision::tf32;
  const unsigned size = tf32 ? 4 : 2;
  std::array<cuuint64_t, 2> extents = {static_cast<cuuint64_t>(operand.depth),
                                       static_cast<cuuint64_t>(operand.lines)};
  if (!operand.k_major) std::swap(extents[0], extents[1]);
  const cuuint64_t pitch = operand.stride * size;
  const std::array<cuuint32_t, 2> box = {128 / size, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> dense = {1, 1};
  CUtensorMap map;
  // With this type, TMA rounds f32 to tf32 on the way. Promotion to wider L2 requests gains
  // nothing, and costs up to a fifth where rows do not start on cache lines.
  if (encode == nullptr ||
      encode(&map, tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
             const_cast<void*>(operand.data), extents.data(), &pitch, box.data(), dense.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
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
HopperOperand boxes_of(bool k_major, int part_lines, int depth = 64) {
  const int box_rows = k_major ? part_lines : std::gcd(part_lines, depth);
  return {{}, nullptr, part_lines / box_rows, box_rows, k_major};
}

HopperOperand describe(const PlanarOperand& operand, Precision precision, int part_lines) {
  HopperOperand described =
      boxes_of(operand.planes.front().k_major, part_lines, precision == Precision::tf32 ? 32 : 64);
  described.largest = operand.largest;
  CUtensorMap* map = described.planes;
  for (const Operand& plane : operand.planes) *map++ = map_of(plane, precision, described.box_rows);
  return described;
}

HopperProduct product_of(const GemmOp& op, const Tiling& tiling, const HopperOperand& a,
                         const PlanarOperand& b, const Output& output) {
  const auto lines =
      static_cast<int>(round_up(tiling.tile.cols, b.planes.front().k_major ? 1 : 64));
  return {a,
          describe(b, op.precision, lines / tiling.cluster_rows),
          TileOrder(size_of_product(op), tiling),
          tiling.cluster_rows,
          tiling.cluster_cols,
          static_cast<int>(op.a.cols),
          can_defer(output, storage_type(op.precision)),
          output};
}

}  // namespace

Tiling hopper_tiling(const GpuTraits& gpu, const GemmOp& op, std::span<const TileShape> shapes,
                     int planes, double repeats_in_a) {
  const int products = op.precision == Precision::tf32 ? 2 : planes * (planes + 1) / 2;
  const int operand_bytes = op.precision == Precision::tf32 ? 4 : 2 * planes;
  return choose_tiling(
      gpu, size_of_product(op), shapes,
      {2048.0 / products, operand_bytes, 4, true, straddles_sectors(op), repeats_in_a});
}

HopperProduct hopper_product(const GemmOp& op, const Tiling& tiling, const PlanarOperand& a,
                             const PlanarOperand& b, const Output& output) {
  const int part_lines = tiling.tile.rows / tiling.cluster_cols;
  return product_of(op, tiling, describe(a, op.precision, part_lines), b, output);
}

HopperPatchProduct hopper_product(const PatchGemm& gemm, const Tiling& tiling, const Operand& b,
                                  const Output& output) {
  HopperOperand a = boxes_of(!gemm.transposed, tiling.tile.rows / tiling.cluster_cols);
  a.planes[0] = map_of(gemm.patches, a.box_rows);
  return {product_of(gemm.op, tiling, a, {{b}}, output), gemm.patches};
}

Grid hopper_grid(const GpuTraits& gpu, const HopperProduct& product, int threads,
                 int shared_bytes) {
  // No more clusters than give the fewest waves, which then line up with the order's bands.
  const int cluster = product.cluster_rows * product.cluster_cols;
  const std::int64_t waves = ceil_div(product.order.count(), gpu.multiprocessors / cluster);
  return {ceil_div(product.order.count(), waves) * cluster, threads, shared_bytes, cluster};
}

void launch_hopper(Launcher& launcher, const HopperKernel& kernel, const GemmOp& op,
                   const Tiling& tiling, const PlanarOperand& a, const PlanarOperand& b,
                   Guard guard) {
  launcher.note(tiling);
  with_splits(
      launcher, op, tiling.splits, guard,
      [&](const Output& output) {
        const HopperProduct product = hopper_product(op, tiling, a, b, output);
        launcher.launch(kernel.function,
                        hopper_grid(launcher.gpu(), product, kernel.threads, kernel.shared_bytes),
                        product);
      },
      scale_of_parts(static_cast<int>(a.planes.size())));
}

}  // namespace gemmate::gpu
