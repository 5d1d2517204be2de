// Each element is split into three bf16 parts, which hold all of it whatever its size; six products
// of parts then give 25 bits of each term. That is twice the arithmetic of the f16 split, but it
// takes one pass over the operands, and suits sparse ones and those of a wide range.

#include "backends/gpu/nvidia/gemm/split/split_source.cuh"

namespace gemmate::gpu {
namespace {

constexpr int threads = SplitSource::threads;

// Under this, no sum of 2^31 products of scaled elements overflows.
constexpr float too_large = 0x1p32F;
// Tensor cores round toward zero. That shows beside SGEMM only in a sum of a few neighbouring
// terms, as with a banded matrix.
constexpr int least_terms = 16;

/// What some threads saw of A and of B.
struct Census {
  unsigned long long not_zero[2];
  int unusual;

  __device__ void operator+=(const Census& other) {
    not_zero[0] += other.not_zero[0];
    not_zero[1] += other.not_zero[1];
    unusual |= other.unusual;
  }
};

struct Sources {
  SplitSource both[2];
  Guard guard;
  Census* censuses;  ///< one for each block
  unsigned blocks;
  int* verdict;
};

/// The block's sum, in thread 0.
__device__ Census sum_over_block(Census mine) {
  __shared__ Census warps[SplitSource::warps];
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) {
    mine += {{shuffle_xor(mine.not_zero[0], mask), shuffle_xor(mine.not_zero[1], mask)},
             shuffle_xor(mine.unusual, mask)};
  }
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = mine;
  __syncthreads();
  for (int warp = 1; threadIdx.x == 0 && warp < SplitSource::warps; ++warp) mine += warps[warp];
  return mine;
}

__global__ void __launch_bounds__(threads, 4) split(const __grid_constant__ Sources sources) {
  await_previous_kernel();
  if (!sources.guard.open()) return;
  Census mine{};
  const unsigned tiles = sources.both[0].tiles + sources.both[1].tiles;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
    SourceTile tile(sources.both, index);
    tile.load();
    unsigned not_zero = 0;
#pragma unroll
    for (int i = 0; i < SplitSource::each; ++i) {
      Quad<float> rest = tile.quads[i];
#pragma unroll
      for (float& x : rest.at) {
        not_zero += x != 0;
        mine.unusual |= !(fabsf(x) < too_large);
        x = __fmul_rn(x, bf16_part_scale);
      }
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        const Quad<BFloat16> rounded = quad_cast<BFloat16>(rest);
        tile.store(part, i, rounded);
#pragma unroll
        for (int j = 0; j < 4; ++j) rest.at[j] -= to_float(rounded.at[j]);
      }
    }
    const unsigned of_a = index < sources.both[0].tiles ? not_zero : 0;
    mine += {{of_a, not_zero - of_a}, 0};
  }
  mine = sum_over_block(mine);
  if (threadIdx.x == 0) sources.censuses[blockIdx.x] = mine;
}

enum Verdict { unsplit, in_parts, not_wanted };

__global__ void __launch_bounds__(threads) judge(const __grid_constant__ Sources sources) {
  await_previous_kernel();
  const bool wanted = sources.guard.open();
  Census all{};
  for (unsigned block = threadIdx.x; wanted && block < sources.blocks; block += threads) {
    all += sources.censuses[block];
  }
  all = sum_over_block(all);
  if (threadIdx.x > 0) return;
  const auto full = [&](int side) {
    return all.not_zero[side] / least_terms >= sources.both[side].lines;
  };
  *sources.verdict = !wanted ? not_wanted : !all.unusual && full(0) && full(1) ? in_parts : unsplit;
}

}  // namespace

KernelChoice choose_split_bf16(const GpuTraits& gpu, const GemmOp& op, PartsPlanner plan,
                               const KernelChoice& fallback) {
  const auto [m, n, k] = size_of_product(op);
  const PartsProduct product = plan(gpu, op, 3);
  const auto run = [=](Launcher& launcher, Guard guard) {
    auto* verdict = static_cast<int*>(launcher.take(sizeof(int)));
    launcher.note("split into bf16");
    launcher.lend_workspace([&] {
      const SplitSource a(launcher, op.a, 3, guard);
      const SplitSource b(launcher, op.b.transposed(), 3, guard);
      // Few blocks, since behind a closed guard each would only cost time.
      const unsigned blocks = std::min<unsigned>(a.tiles + b.tiles, 4 * gpu.multiprocessors);
      auto* censuses = static_cast<Census*>(launcher.take(blocks * sizeof(Census)));
      const Sources sources{{a, b}, guard, censuses, blocks, verdict};
      launcher.launch(split, {blocks, threads}, sources);
      launcher.launch(judge, {1, threads}, sources);
      product.run(launcher, {a.planes()}, {b.planes()}, {verdict, in_parts});
    });
    launcher.note("or else ", fallback.kernel);
    fallback.run(launcher, {verdict, unsplit});
  };
  return {.kernel = product.kernel,
          .cycles = product.cycles +
                    streaming_cycles(gpu, 10.0 * static_cast<double>((m + n) * k)) +
                    2 * streaming_cycles(gpu, 0),
          .run = run,
          .fallback = fallback.kernel};
}

}  // namespace gemmate::gpu
