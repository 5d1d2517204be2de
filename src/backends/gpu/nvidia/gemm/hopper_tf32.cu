// tf32 with one operand that does not run along k. wgmma cannot turn a 32-bit tile in shared
// memory, but it can take its left operand from registers, and that saves a pass to repack it. If
// the operand is B, the kernel computes C transposed.

#include "backends/gpu/nvidia/gemm/hopper_launch.cuh"

namespace gemmate::gpu {
namespace {

template <int Cols>
struct TurningBlock : HopperBlock<float, 1, 128, Cols> {
  static constexpr int most_boxes = 128 / 32 + 1;
};

struct TurningProduct : HopperProduct {
  bool transposed;  ///< whether the output has a row for each of the product's columns
};

/// A warp's 16 lines of a step, from boxes of 32 of k by 32 lines.
__device__ __forceinline__ void read_turned(unsigned (&slices)[4][4], unsigned tile, int warp) {
  const unsigned lane = threadIdx.x % 32;
  const unsigned box = tile + warp % 4 / 2 * 32 * 128;
  // Half of the lanes read their two k in the other order, so that no two meet in a bank.
  const bool swapped = lane >= 16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned line = warp % 2 * 16 + half * 8 + lane / 4;
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      unsigned words[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const unsigned k = lane % 4 + (i ^ swapped) * 4;
        const unsigned at = box + (k * 128 + (line * 4 ^ k * 16)) + slice * 8 * 128;
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[i]) : "r"(at) : "memory");
      }
      slices[slice][half] = swapped ? words[1] : words[0];
      slices[slice][half + 2] = swapped ? words[0] : words[1];
    }
  }
}

/// As store_fragments, for sums whose 16 rows are columns of C, from `left` on.
template <int Count>
__device__ __forceinline__ void store_transposed(const Output& output, const float (&sums)[Count],
                                                 Patch<float>& room, int top, int left, int split,
                                                 int first_row) {
  auto& patch = reinterpret_cast<Quad<float>(&)[32][5]>(room);
  static_assert(sizeof patch <= sizeof room);
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int turn = 0; turn < Count / 16; ++turn) {
    if (top + turn * 32 >= output.c.rows || left >= output.c.cols) return;
    if (top + turn * 32 < first_row) continue;
    unsigned chosen = 1U << turn;
    asm("" : "+r"(chosen));  // See store_fragments.
#pragma unroll
    for (int first = 0; first < Count; first += 16) {
      if ((chosen & 1U << first / 16) == 0) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        auto* row = reinterpret_cast<float*>(patch[i / 4 * 8 + lane % 4 * 2 + i % 2]);
        row[lane / 4 + i / 2 % 2 * 8] = sums[first + i];
      }
    }
    __syncwarp();
    store_as<float, 4>(
        output, StagedQuads<float>{&patch[lane / 4][lane % 4], 8 * 5, top + turn * 32 + lane / 4, 8,
                                   left + lane % 4 * 4, split});
    __syncwarp();
  }
}

template <class Block>
__global__ void __launch_bounds__(Block::threads, 1)
    turning_gemm(const __grid_constant__ TurningProduct product) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(memory);
  const Membership member(product);
  const int warp = __shfl_sync(0xFFFFFFFFU, threadIdx.x / 32, 0);
  prepare_ring<Block>(product, member, shared, warp);
  if (warp >= Block::consumer_warps) {
    run_producer<Block>(product, member, shared, warp);
    return;
  }

  take_registers<Block>();
  RingReader<Block> ring(shared, member, warp);
  TilePlace place = product.order[member.first];
  await_ring(member);
  for (int index = member.first; index < member.end;
       index += member.step, place = product.order[index]) {
    float sums[Block::cols / 2] = {};
    // While one group of warps waits and reads, the other keeps the tensor cores busy.
#pragma unroll 1
    for (int step = 0; step < place.steps; ++step) {
      const auto [a, b] = ring.acquire();
      unsigned slices[4][4];
      read_turned(slices, a, warp);
#pragma unroll
      for (auto& slice : slices) pin(slice);
      pin(sums);
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) wgmma_from_registers(sums, slices[slice], b, slice);
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
      ring.release();
    }
    const int2 corner = member.corner<Block>(product, place);
    const int2 origin = origin_of(product, corner);
    const int top = origin.y + warp * 16;
    if (top < corner.y) continue;
    Patch<float>& patch = shared.scratch[warp].patch;
    if (product.transposed) {
      store_transposed(product.output, sums, patch, origin.x, top, place.split, corner.x);
    } else {
      store_fragments<float, Block::cols>(product.output, sums, patch, top, origin.x, place.split,
                                          corner.x);
    }
  }
}

template <int Cols>
KernelOf<TurningProduct> turning_kernel() {
  using Block = TurningBlock<Cols>;
  return {{.rows = Block::rows,
           .cols = Cols,
           .depth = Block::depth,
           .efficiency = 0.96,
           .store_cost = 2.5},
          Block::threads,
          Block::shared_bytes,
          turning_gemm<Block>};
}

}  // namespace

std::optional<KernelChoice> choose_hopper_turning(const GpuTraits& gpu, const GemmOp& op) {
  const auto turned_bytes = [](ConstMatrixView lines) {
    const std::optional<Operand> operand = in_place(lines, false);
    return operand && !operand->k_major ? lines.rows * lines.cols * size_of(lines.type) : 0;
  };
  const std::int64_t of_a = turned_bytes(op.a);
  const std::int64_t of_b = turned_bytes(op.b.transposed());
  if (of_a + of_b == 0) return std::nullopt;
  const bool transposed = of_b > of_a;
  const GemmOp done = transposed ? op.transposed() : op;

  const std::vector kernels = {turning_kernel<256>(), turning_kernel<192>(), turning_kernel<128>(),
                               turning_kernel<64>()};
  const Tiling tiling = hopper_tiling(gpu, done, shapes_of(kernels), 1);
  const auto run = [=, kernel = kernels[tiling.shape]](Launcher& launcher, Guard guard) {
    const Operand a = prepare_operand(launcher, done.a, false, guard);
    const Operand b = prepare_operand(launcher, done.b.transposed(), true, guard);
    launcher.note(transposed ? "B" : "A", " turned in registers");
    launcher.note(tiling);
    with_splits(launcher, op, tiling.splits, guard, [&](const Output& output) {
      const HopperProduct product =
          with_inner_tiles(hopper_product(done, tiling, {{a}}, {{b}}, output), done, tiling.tile);
      launcher.launch(kernel.function,
                      hopper_grid(gpu, product, kernel.threads, kernel.shared_bytes),
                      {product, transposed});
    });
  };
  const double saved = streaming_cycles(gpu, 2 * static_cast<double>(std::max(of_a, of_b)));
  return KernelChoice{"hopper", tiling.cycles + repacking_cycles(gpu, op, true) - saved, run};
}

}  // namespace gemmate::gpu
