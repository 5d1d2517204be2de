// The products of f32 operands' parts, on mma.sync. See split.h.

#include "backends/gpu/nvidia/gemm/mma_gemm.cuh"
#include "backends/gpu/nvidia/gemm/mma_narrow.cuh"
#include "backends/gpu/nvidia/gemm/probe.cuh"
#include "backends/gpu/nvidia/gemm/split/unscale.cuh"

namespace gemmate::gpu {
namespace {

constexpr int depth = 32;

template <int Planes>
struct PartsBlock : MmaBlock<128, 128, 2 * depth, 2, 4, Planes> {
  using Element = std::conditional_t<Planes == 2, Half, BFloat16>;
  static constexpr int planes = Planes;
  static constexpr int plane_bytes = (128 + 128) * 2 * depth;
  static constexpr int stages = 6 / Planes;
  static constexpr int stage_bytes = Planes * plane_bytes;
  static constexpr int shared_bytes = stages * stage_bytes;
};

struct PartsArguments {
  Operand a[3];
  Operand b[3];
  const unsigned* a_largest;
  const unsigned* b_largest;
  TileOrder order;
  Output output;
};

/// Adds `term` to `sum`, and returns what the rounding lost if `sum` is the larger.
__device__ __forceinline__ float add_with_rest(float& sum, float term) {
  const float before = sum;
  sum += term;
  return term - (sum - before);
}

/// Tensor cores round toward zero, so they sum only one step's 32 terms, and the high parts'
/// product apart from the small cross terms. The plain cores add the steps, rounding to nearest.
/// Each total is `sums` + `rests`, so that the error does not grow with k. Three parts serve sums
/// of few terms, where any rounding shows, so their `rests` take only the cross terms and what the
/// additions lose.
template <class T, int Planes, int Across>
__device__ __forceinline__ void add_step(float* sums, float* rests,
                                         const Fragment<T> (&a)[Planes][2],
                                         const Fragment<T> (&b)[Across][Planes][2]) {
  float high[Across * 8] = {};
  float own[Across * 8] = {};
  float* const cross = Planes == 3 ? rests : own;
#pragma unroll
  for (int slice = 0; slice < 2; ++slice) {
#pragma unroll
    for (int pair = Planes * Planes - 1; pair >= 0; --pair) {
      const int a_plane = pair / Planes;
      const int b_plane = pair % Planes;
      if (a_plane + b_plane >= Planes) continue;
#pragma unroll
      for (int j = 0; j < Across * 2; ++j) {
        mma_narrow<T>((pair == 0 ? high : cross) + j * 4, a[a_plane][slice].words,
                      b[j / 2][b_plane][slice].words + j % 2 * 2);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Across * 8; ++i) {
    rests[i] +=
        Planes == 3 ? add_with_rest(sums[i], high[i]) : fmaf(own[i], 1 / low_part_scale, high[i]);
  }
}

template <class Block, bool AKMajor, bool BKMajor, int Count, int... Plane>
__device__ __forceinline__ void multiply_parts(const PartsArguments& product,
                                               const TilePlace& place, unsigned ring,
                                               unsigned warp_row, unsigned warp_col,
                                               float (&sums)[Count],
                                               std::integer_sequence<int, Plane...>) {
  using T = typename Block::Element;
  using ATile = OperandTile<T, Block::rows, depth, AKMajor, Block::threads>;
  using BTile = OperandTile<T, Block::cols, depth, BKMajor, Block::threads>;
  constexpr int across = Block::warp_cols / 16;
  constexpr int b_offset = Block::rows * Block::depth_bytes;
  const int first_k = place.first_step * depth;
  const int end_k = min(first_k + place.steps * depth, product.a[0].depth);
  // All of an operand's planes have one shape, so the compiler keeps one set of bounds.
  const auto like = [](Operand first, const Operand& plane) {
    first.data = plane.data;
    return first;
  };
  ATile a_tiles[] = {
      {like(product.a[0], product.a[Plane]), place.row * Block::rows, first_k, end_k}...};
  BTile b_tiles[] = {
      {like(product.b[0], product.b[Plane]), place.col * Block::cols, first_k, end_k}...};

  unsigned writing = 0;
  unsigned reading = 0;
  const auto advance = [](unsigned& stage) {
    stage = stage + Block::stage_bytes == Block::shared_bytes ? 0 : stage + Block::stage_bytes;
  };
  const auto fetch = [&] {
    (a_tiles[Plane].fetch(ring + writing + Plane * Block::plane_bytes), ...);
    (b_tiles[Plane].fetch(ring + writing + Plane * Block::plane_bytes + b_offset), ...);
    asm volatile("cp.async.commit_group;");
    advance(writing);
  };

  float rests[Count] = {};
#pragma unroll 1
  for (int stage = 0; stage < Block::stages - 1; ++stage) fetch();
#pragma unroll 1
  for (int step = 0; step < place.steps; ++step, advance(reading)) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Block::stages - 2) : "memory");
    __syncthreads();
    const auto read = [&]<class Tile, bool IsA>(Fragment<T>(&into)[Block::planes][2], int line) {
#pragma unroll
      for (int i = 0; i < Block::planes * 2; ++i) {
        const unsigned plane = ring + reading + i / 2 * Block::plane_bytes + (IsA ? 0 : b_offset);
        into[i / 2][i % 2] =
            Tile::template read<IsA>(plane, IsA ? warp_row : warp_col, line, i % 2 * 16);
      }
    };
    Fragment<T> b[across][Block::planes][2];
#pragma unroll
    for (int j = 0; j < across; ++j) read.template operator()<BTile, false>(b[j], j * 16);
#pragma unroll
    for (int i = 0; i < Block::warp_rows / 16; ++i) {
      Fragment<T> a[Block::planes][2];
      read.template operator()<ATile, true>(a, i * 16);
      if (i == 0) fetch();
      add_step(sums + i * across * 8, rests + i * across * 8, a, b);
    }
    if (step % 8 == 7 || step + 1 == place.steps) {
#pragma unroll
      for (int i = 0; i < Count; ++i) rests[i] = add_with_rest(sums[i], rests[i]);
    }
  }
}

template <class Block>
__global__ void __launch_bounds__(Block::threads, 1)
    mma_parts(const __grid_constant__ PartsArguments product) {
  extern __shared__ __align__(128) Quad<float> ring[];
  const TilePlace place = product.order[blockIdx.x];
  const unsigned warp = threadIdx.x / 32;
  const unsigned warp_row = warp / Block::warps_across * Block::warp_rows;
  const unsigned warp_col = warp % Block::warps_across * Block::warp_cols;
  await_previous_kernel();
  if (!product.output.guard.open()) return;

  float sums[Block::warp_rows * Block::warp_cols / 32] = {};
  with_layouts(product.a[0].k_major, product.b[0].k_major, [&](auto a_k_major, auto b_k_major) {
    multiply_parts<Block, a_k_major, b_k_major>(product, place, shared_address(ring), warp_row,
                                                warp_col, sums,
                                                std::make_integer_sequence<int, Block::planes>{});
  });

  const int top = place.row * Block::rows + warp_row;
  const int left = place.col * Block::cols + warp_col;
  unscale<Block::planes, Block::warp_cols>(product.a_largest, product.b_largest, product.output,
                                           sums, top, left);
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  store_fragments<float, Block::warp_cols>(
      product.output, sums, reinterpret_cast<Patch<float>*>(ring)[warp], top, left, place.split);
}

template <class Block>
PartsProduct plan(const GpuTraits& gpu, const GemmOp& op) {
  const TileShape shape{Block::rows, Block::cols, depth, 0.85};
  const int products = Block::planes * (Block::planes + 1) / 2;
  const Tiling tiling = choose_tiling(gpu, size_of_product(op), {&shape, 1},
                                      {gpu.rates.f16 / products, 2 * Block::planes, sizeof(float)});
  const TileOrder order(size_of_product(op), tiling);
  return {"mma_split", tiling.cycles,
          [=](Launcher& launcher, const PlanarOperand& a, const PlanarOperand& b, Guard guard) {
            launcher.note(tiling);
            with_splits(
                launcher, op, tiling.splits, guard,
                [&](const Output& output) {
                  PartsArguments arguments{{}, {}, a.largest, b.largest, order, output};
                  std::ranges::copy(a.planes, arguments.a);
                  std::ranges::copy(b.planes, arguments.b);
                  launcher.launch(mma_parts<Block>,
                                  {order.count(), Block::threads, Block::shared_bytes}, arguments);
                },
                scale_of_parts(Block::planes));
          }};
}

struct HalfInstruction {
  using Sum = float;
  static constexpr int products = 16 * 8 * 16;

  __device__ static void run(float* sums, unsigned word) {
    const unsigned words[4] = {word, word, word, word};
    mma_narrow<Half>(sums, words, words);
  }
};

struct PlainInstructions {
  using Sum = float;
  static constexpr int products = 16 * 32;

  __device__ static void run(float* sums, unsigned /*word*/) {
#pragma unroll
    for (int i = 0; i < 16; ++i) asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(sums[i % 4]));
  }
};

}  // namespace

PartsProduct plan_mma_parts(const GpuTraits& gpu, const GemmOp& op, int parts) {
  return parts == 2 ? plan<PartsBlock<2>>(gpu, op) : plan<PartsBlock<3>>(gpu, op);
}

double measure_f16_rate(const GpuTraits& gpu) { return measure_rate<HalfInstruction>(gpu); }
double measure_f32_rate(const GpuTraits& gpu) { return measure_rate<PlainInstructions>(gpu); }

}  // namespace gemmate::gpu
