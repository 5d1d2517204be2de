// The Hopper kernel's tiles in bf16, f16 and tf32.

#include "backends/gpu/nvidia/gemm/hopper_gemm.cuh"

namespace gemmate::gpu {
namespace {

/// The tiles for any output come first, then those that need a DeferredStore, then the transposed.
struct Tiles {
  std::vector<TileShape> shapes;
  std::vector<HopperKernel> kernels;  ///< for each shape
  std::size_t for_any_output = 0;
  std::size_t untransposed = 0;
};

template <class T, int Rows, int... Cols>
void add_tiles(Tiles& tiles) {
  (tiles.kernels.push_back(hopper_kernel<T, 1, Rows, Cols>()), ...);
}

/// There are many, so that some tile fills the chip's last wave.
template <class T>
Tiles make_tiles() {
  Tiles tiles;
  add_tiles<T, 128, 256, 224, 192, 160, 128, 96, 64>(tiles);
  add_tiles<T, 64, 256, 192, 128, 96, 64, 32>(tiles);
  tiles.for_any_output = tiles.kernels.size();
  add_tiles<T, 128, 208, 176, 144, 112, 80>(tiles);
  add_tiles<T, 64, 112, 80>(tiles);
  tiles.untransposed = tiles.kernels.size();
  for (std::size_t i = 0; sizeof(T) == 2 && i < tiles.untransposed; ++i) {
    HopperKernel kernel = tiles.kernels[i];
    if (kernel.shape.rows == kernel.shape.cols) continue;
    std::swap(kernel.shape.rows, kernel.shape.cols);
    kernel.shape.transposed = true;
    kernel.shape.store_cost = 2.8;  // A warp has only 32 bytes of each row of C.
    tiles.kernels.push_back(kernel);
  }
  tiles.shapes = shapes_of(tiles.kernels);
  return tiles;
}

template <class T>
const Tiles& tiles_of() {
  static const Tiles& tiles = *new Tiles(make_tiles<T>());  // An exit handler may still multiply.
  return tiles;
}

std::span<const TileShape> shapes_for(const GemmOp& op, const Tiles& tiles) {
  const DeferredOutput output(output_of(op.c, op.epilogue, {}));
  const std::span all(tiles.shapes);
  if (output.c == nullptr) return all.first(tiles.for_any_output);
  return output.in_f32 || !op.epilogue.plain() ? all.first(tiles.untransposed) : all;
}

}  // namespace

KernelChoice choose_hopper(const GpuTraits& gpu, const GemmOp& op) {
  const bool k_major_only = op.precision == Precision::tf32;
  const Tiles& tiles = k_major_only                      ? tiles_of<float>()
                       : op.precision == Precision::bf16 ? tiles_of<BFloat16>()
                                                         : tiles_of<Half>();
  const Tiling tiling = hopper_tiling(gpu, op, shapes_for(op, tiles), 1);
  const KernelChoice choice = hopper_choice(gpu, op, tiles.kernels[tiling.shape], tiling);
  const auto turning = k_major_only ? choose_hopper_turning(gpu, op) : std::nullopt;
  return turning && turning->cycles < choice.cycles ? *turning : choice;
}

}  // namespace gemmate::gpu
