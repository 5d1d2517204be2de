// A weight gradient and its update in one Hopper kernel. Warps of their own update each tile
// while the tensor cores work on the next, so the optimizer's traffic hides behind the arithmetic.
// A block's last tile has no next, and all its warps update it straight from shared memory.
// Compiled as optimizer_rule.h asks.

#include "backends/gpu/fusions/fused_ops.h"
#include "backends/gpu/nvidia/fusions/quick_ratios.cuh"
#include "backends/gpu/nvidia/gemm/hopper_gemm.cuh"

namespace gemmate::gpu {
namespace {

constexpr int consumer_warps = 8;
constexpr int quads_in_flight = 4;

/// The widest tile needs 168 registers a thread, which leaves room for four other warps.
template <class T, int Cols>
struct FusedOptimizerBlock : HopperBlock<T, 1, consumer_warps * 16, Cols> {
  static constexpr int producer_warps = Cols == 256 ? 1 : 4;
  static constexpr int updater_warps = Cols == 256 ? 3 : 4;
  static constexpr int threads = (consumer_warps + producer_warps + updater_warps) * 32;
  static constexpr int pieces = consumer_warps * 16 * Cols / (32 * 4 * quads_in_flight);
  static constexpr int staged_stride = Cols + 8;  // The padding spreads the banks.
};

struct FusedOptimizer {
  HopperProduct product;
  OptimizerOp update;
};

template <class Block>
struct FusedOptimizerShared {
  typename Block::Shared ring;
  volatile int stored[consumer_warps];  ///< how many tiles each warp has left in global memory
};

/// The rows of a tile that a warp updates at once.
template <class Block>
class Piece {
 public:
  __device__ Piece(const FusedOptimizer& job, int2 corner, int index)
      : job_(job),
        row_(index * (Block::rows / Block::pieces) + threadIdx.x % 32 / across),
        corner_(corner) {
    for_each_quad([&](int i, std::int64_t at, int, int) { quads_[i].load(job_.update, at); });
  }

  /// `gradients` are the whole tile's.
  __device__ void update(const OptimizerRule<float>& rule, const float* gradients,
                         std::int64_t stride) {
    Quad<float> sums[quads_in_flight];
    for_each_quad([&](int i, std::int64_t, int row, int col) {
      sums[i] = load_quad(gradients + row * stride + col, 4, true);
    });
    for_each_quad([&](int i, std::int64_t at, int, int) {
      quads_[i].update(job_.update, at, rule, sums[i]);
    });
  }

 private:
  static constexpr int across = Block::cols / 4;

  template <class Visit>
  __device__ void for_each_quad(const Visit& visit) const {
    const MatrixView& c = job_.product.output.c;
#pragma unroll
    for (int i = 0; i < quads_in_flight; ++i) {
      const int row = row_ + i * 32 / across;
      const int col = (threadIdx.x % 32 + i * 32) % across * 4;
      if (corner_.y + row >= static_cast<int>(c.rows) ||
          corner_.x + col >= static_cast<int>(c.cols))
        continue;
      visit(i, ((corner_.y + row) * c.row_stride + corner_.x + col) >> 2, row, col);
    }
  }

  const FusedOptimizer& job_;
  int row_;
  int2 corner_;
  ParameterQuad<typename Block::Element, QuickRatios> quads_[quads_in_flight];
};

/// Leaves the last tile's gradients in the ring, and the others' in C.
template <class Block>
__device__ __forceinline__ void multiply(const FusedOptimizer& job, const Membership& member,
                                         FusedOptimizerShared<Block>& shared, int warp) {
  const HopperProduct& product = job.product;
  RingReader<Block> ring(shared.ring, member, warp);
  const int lane = threadIdx.x % 32;
  float sums[Block::cols / 2];
  for (int index = member.first, stored = 1;; ++stored) {
    const TilePlace place = product.order[index];
    sum_tile<Block, false, false>(ring, place.steps, last_slices<Block>(product, place), sums,
                                  [] {});
    const auto alpha = static_cast<float>(product.output.epilogue.alpha);
#pragma unroll
    for (float& sum : sums) sum *= alpha;
    index += member.step;
    if (index >= product.order.count()) break;

    const MatrixView& c = product.output.c;
    const int2 corner = member.corner<Block>(product, place);
    const int row = corner.y + warp * 16 + lane / 4;
    float* first = static_cast<float*>(c.data) + row * c.row_stride + corner.x;
    const int cols = static_cast<int>(c.cols) - corner.x;
#pragma unroll
    for (int i = 0; i < Block::cols / 2; i += 2) {
      const int below = i / 2 % 2 * 8;
      if (row + below >= c.rows || i / 4 * 8 >= cols) continue;
      *reinterpret_cast<float2*>(first + below * c.row_stride + i / 4 * 8 + lane % 4 * 2) = {
          sums[i], sums[i + 1]};
    }
    __threadfence_block();
    __syncwarp();
    if (lane == 0) shared.stored[warp] = stored;
  }

  // The ring is free once both groups are done with it.
  constexpr int stride = Block::staged_stride;
  static_assert(Block::rows * stride * sizeof(float) <= sizeof(shared.ring.ring));
  float* rows = reinterpret_cast<float*>(shared.ring.ring) + warp * 16 * stride;
  asm volatile("bar.sync 1, %0;" ::"n"(consumer_warps * 32) : "memory");
#pragma unroll
  for (int i = 0; i < Block::cols / 2; i += 2) {
    *reinterpret_cast<float2*>(rows + (lane / 4 + i / 2 % 2 * 8) * stride + i / 4 * 8 +
                               lane % 4 * 2) = {sums[i], sums[i + 1]};
  }
}

/// Starts one row of a tile's weights and moments on its way to the L2 cache.
template <class Block>
__device__ __forceinline__ void prefetch_row(const FusedOptimizer& job, int row, int left) {
  const MatrixView& c = job.product.output.c;
  if (row >= c.rows || left >= c.cols) return;
  const int bytes = min(static_cast<int>(c.row_stride) - left, Block::cols) * 4;
  const auto prefetch = [&](const void* buffer) {
    if (buffer == nullptr) return;
    const float* start = static_cast<const float*>(buffer) + row * c.row_stride + left;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
  };
  prefetch(job.update.weights);
  prefetch(job.update.first_moment);
  prefetch(job.update.second_moment);
}

template <class Block>
__device__ __forceinline__ void update_beside(const FusedOptimizer& job, const Membership& member,
                                              FusedOptimizerShared<Block>& shared, int warp) {
  const HopperProduct& product = job.product;
  const MatrixView& c = product.output.c;
  const auto corner_of = [&](int index) {
    return member.corner<Block>(product, product.order[index]);
  };
  constexpr int updaters = Block::updater_warps * 32;
  const int thread = warp * 32 + threadIdx.x % 32;
  // Larger products would push their operands out of the cache.
  if (member.first + member.step >= product.order.count()) {
    const int2 corner = corner_of(member.first);
    for (int row = thread; row < Block::rows; row += updaters)
      prefetch_row<Block>(job, corner.y + row, corner.x);
  }

  const OptimizerRule<float> rule(job.update.settings, *job.update.step);
#pragma unroll 1
  for (std::int64_t at = c.rows * c.row_stride / 4 + blockIdx.x * updaters + thread;
       at < job.update.count / 4; at += gridDim.x * updaters) {
    ParameterQuad<typename Block::Element, QuickRatios> quad;
    quad.load(job.update, at);
    quad.update(job.update, at, rule, static_cast<const Quad<float>*>(job.update.gradients)[at]);
  }

#pragma unroll 1
  for (int turn = warp;; turn += Block::updater_warps) {
    const int tile = turn / Block::pieces;
    const int piece = turn % Block::pieces;
    const int index = member.first + tile * member.step;
    if (index + member.step >= product.order.count()) return;
    const int2 corner = corner_of(index);
    while (shared.stored[piece * consumer_warps / Block::pieces] <= tile) __nanosleep(500);
    __threadfence_block();
    Piece<Block>(job, corner, piece)
        .update(rule, static_cast<const float*>(c.data) + corner.y * c.row_stride + corner.x,
                c.row_stride);
  }
}

template <class Block>
__global__ void __launch_bounds__(Block::threads, 1)
    fused_optimizer(const __grid_constant__ FusedOptimizer job) {
  static_assert(Block::pieces >= Block::threads / 32, "every warp must reach the barrier");
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<FusedOptimizerShared<Block>*>(memory);
  const Membership member(job.product);
  const int warp = __shfl_sync(0xFFFFFFFFU, threadIdx.x / 32, 0);
  if (threadIdx.x < consumer_warps) shared.stored[threadIdx.x] = 0;
  const int later_tiles = (job.product.order.count() - 1 - member.first) / member.step;
  const int2 last_corner = member.corner<Block>(
      job.product, job.product.order[member.first + later_tiles * member.step]);
  prepare_ring<Block>(job.product, member, shared.ring, warp);

  const int helper = warp - consumer_warps;
  if (helper >= 0 && helper < Block::producer_warps) {
    produce<Block, Block::producer_warps>(job.product, member, shared.ring, helper);
    await_previous_kernel();  // Only the lane that copied has waited.
  } else {
    await_ring(member);
    helper < 0 ? multiply(job, member, shared, warp)
               : update_beside(job, member, shared, helper - Block::producer_warps);
  }
  __syncwarp();

  const OptimizerRule<float> rule(job.update.settings, *job.update.step);
#pragma unroll 1
  for (int index = warp; index < Block::pieces; index += Block::threads / 32) {
    Piece<Block> piece(job, last_corner, index);
    if (index == warp) __syncthreads();  // The first piece's weights load while the sums are made.
    piece.update(rule, reinterpret_cast<const float*>(shared.ring.ring), Block::staged_stride);
  }
}

template <class T, int Cols>
KernelOf<FusedOptimizer> kernel() {
  using Block = FusedOptimizerBlock<T, Cols>;
  return {{Block::rows, Cols, Block::depth},
          Block::threads,
          sizeof(FusedOptimizerShared<Block>),
          fused_optimizer<Block>};
}

template <class T>
std::vector<KernelOf<FusedOptimizer>> kernels_of() {
  return {kernel<T, 256>(), kernel<T, 128>(), kernel<T, 64>()};
}

}  // namespace

std::optional<KernelChoice> choose_hopper_fused_optimizer(const GpuTraits& gpu,
                                                          const FusedOptimizerOp& op) {
  const GemmOp& gradient = op.gradient;
  const auto& [a, b, c, precision, epilogue] = gradient;
  const bool along_lines = rows_aligned(a.transposed(), 16) && rows_aligned(b, 16);
  if (size_of(a.type) != 2 || !along_lines || !rows_aligned(c, 32) || c.empty() || a.cols == 0 ||
      std::max({c.rows, c.cols, a.cols}) > 1 << 30 || epilogue.alpha == 0 || epilogue.beta != 0) {
    return std::nullopt;
  }
  const auto kernels = precision == Precision::bf16 ? kernels_of<BFloat16>() : kernels_of<Half>();
  // With split-K, the optimizer is a launch of its own.
  const Tiling tiling =
      hopper_tiling(gpu, gradient, shapes_of(kernels), 1, 1, streaming_cycles(gpu, 0));
  if (tiling.splits > 1) return std::nullopt;

  const auto run = [=, kernel = kernels[tiling.shape]](Launcher& launcher, Guard) {
    launcher.note(tiling);
    const auto operand = [](ConstMatrixView stored) -> PlanarOperand {
      return {{{stored.data, stored.row_stride, static_cast<int>(stored.cols),
                static_cast<int>(stored.rows), false}}};
    };
    const GemmOp& gradient = op.gradient;
    const HopperProduct product =
        hopper_product(gradient, tiling, operand(gradient.a.transposed()), operand(gradient.b),
                       output_of(gradient.c, gradient.epilogue, {}));
    launcher.launch(kernel.function, hopper_grid(gpu, product, kernel.threads, kernel.shared_bytes),
                    {product, op.update});
  };
  return KernelChoice{"hopper", tiling.cycles, run};
}

}  // namespace gemmate::gpu
