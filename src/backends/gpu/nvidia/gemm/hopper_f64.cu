// f64 on the Hopper ring. wgmma has no f64, so the consumers read their fragments and multiply with
// mma.sync. Unlike `mma`'s warps they never wait for each other, and the next tile is loaded while
// they store.

#include "backends/gpu/nvidia/gemm/hopper_launch.cuh"
#include "backends/gpu/nvidia/gemm/pair_sums.cuh"

namespace gemmate::gpu {
namespace {

constexpr int group_lines = 16;
constexpr int group_bytes = group_lines * 128;

template <int Rows, int Cols, int WarpsDown, int WarpsAcross>
struct F64Block {
  static constexpr int planes = 1;
  static constexpr int rows = Rows;
  static constexpr int cols = Cols;
  static constexpr int depth = 16;
  static constexpr bool keeps_order = true;  // so that terms which cancel in DGEMM do here too
  static constexpr bool can_pair = Rows * Cols <= 64 * 64;
  static constexpr int warps_across = WarpsAcross;
  static constexpr int down = Rows / WarpsDown / group_lines;  ///< a warp's groups of lines
  static constexpr int across = Cols / WarpsAcross / group_lines;
  static constexpr int consumer_warps = WarpsDown * WarpsAcross;
  static constexpr int threads = (consumer_warps + 4) * 32;
  static constexpr int plane_bytes = (Rows + Cols) * 128;
  static constexpr int most_boxes = plane_bytes / group_bytes;
  static constexpr int stages = std::min(192 * 1024 / plane_bytes, 16);
  /// Handing a stage back takes a good part of a small tile's step.
  static constexpr int steps_at_once = stages / 4;

  struct Shared {
    char ring[stages][plane_bytes];
    Quad<double> staged[consumer_warps][down][32];
    Barrier full[stages];
    Barrier empty[stages];
    Barrier other_ring_free;  // See add_pair_sums.
    Barrier sums_landed;
  };
  static_assert(sizeof(Shared) <= 227 * 1024);
};

/// Which of a group's lines takes the `place`th of the 8 places in one half of a fragment. In this
/// order no two lanes meet in a bank under TMA's swizzle, whichever way the operand runs, and each
/// lane's sums are whole quads of C.
__device__ constexpr unsigned line_at(unsigned place, unsigned half) {
  return (place & 1) * 3 ^ (place & 2) * 6 ^ (place & 4) ^ half;
}

/// Where a lane's elements lie in a tile, for each half of a group and each 4 of k.
class FragmentReader {
 public:
  __device__ FragmentReader(bool k_major, unsigned first_group) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned line = line_at(threadIdx.x % 32 / 4, i % 2);
      const unsigned k = i / 2 * 4 + threadIdx.x % 4;
      const unsigned row = k_major ? line : k;
      const unsigned col = k_major ? k : line;
      offsets_[i] = first_group * group_bytes + (row * 128 + col * 8 ^ row % 8 * 16);
    }
    pin(offsets_);
  }

  __device__ double read(unsigned tile, int group, int half, int slice) const {
    double element;
    asm volatile("ld.shared.f64 %0, [%1];"
                 : "=d"(element)
                 : "r"(tile + offsets_[slice * 2 + half] + group * group_bytes)
                 : "memory");
    return element;
  }

 private:
  unsigned offsets_[8];
};

/// 16 x 8 sums and 8 of k.
__device__ __forceinline__ void mma_f64(double (&c)[4], const double (&a)[4], double b0,
                                        double b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
}

/// `sums` has a piece for each group of A's lines and each half of a group of B's.
template <int Down, int Halves>
__device__ __forceinline__ void multiply_step(const FragmentReader& of_a, unsigned a_tile,
                                              const FragmentReader& of_b, unsigned b_tile,
                                              double (&sums)[Down][Halves][4]) {
#pragma unroll
  for (int slice = 0; slice < 4; slice += 2) {
    double b[Halves][2];
#pragma unroll
    for (int j = 0; j < Halves * 2; ++j) {
      b[j / 2][j % 2] = of_b.read(b_tile, j / 4, j / 2 % 2, slice + j % 2);
    }
#pragma unroll
    for (int i = 0; i < Down; ++i) {
      double a[4];
#pragma unroll
      for (int word = 0; word < 4; ++word)
        a[word] = of_a.read(a_tile, i, word % 2, slice + word / 2);
#pragma unroll
      for (int j = 0; j < Halves; ++j) mma_f64(sums[i][j], a, b[j][0], b[j][1]);
    }
  }
}

template <int Down, int Halves>
__device__ __forceinline__ void store_sums(const Output& output,
                                           const double (&sums)[Down][Halves][4],
                                           Quad<double> (&staged)[Down][32], int top, int left,
                                           int split) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int turn = 0; turn < Halves; ++turn) {
    unsigned chosen = 1U << turn;
    asm("" : "+r"(chosen));  // See store_fragments.
#pragma unroll
    for (int each = 0; each < Halves; ++each) {
      if ((chosen & 1U << each) == 0) continue;
#pragma unroll
      for (int i = 0; i < Down * 4; ++i) {
        const int half = i / 2 % 2;
        staged[i / 4][lane].at[line_at(i % 2, half)] =
            sums[i / 4][each / 2 * 2 + half][each % 2 * 2 + i % 2];
      }
    }
    const int row = top + line_at(lane / 4, turn % 2);
    const int col = left + turn / 2 * group_lines + line_at(lane % 4 * 2, 0);
    store_as<double, Down>(output,
                           StagedQuads<double>{&staged[0][lane], 32, row, group_lines, col, split});
  }
}

template <class Block>
__global__ void __launch_bounds__(Block::threads, 1)
    f64_gemm(const __grid_constant__ HopperProduct product) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(memory);
  const Membership member(product);
  const int warp = __shfl_sync(0xFFFFFFFFU, threadIdx.x / 32, 0);
  prepare_ring<Block>(product, member, shared, warp);
  if (product.output.guard.verdict != nullptr) {
    await_previous_kernel();
    if (!product.output.guard.open()) return;
  }
  if (warp >= Block::consumer_warps) {
    run_producer<Block>(product, member, shared, warp);
    return;
  }

  take_registers<Block>();
  const int a_group = warp / Block::warps_across * Block::down;
  const int b_group = warp % Block::warps_across * Block::across;
  const FragmentReader of_a(product.a.k_major, a_group);
  const FragmentReader of_b(product.b.k_major, b_group);
  RingReader<Block> ring(shared, member, 0);
  TilePlace place = product.order[member.first];
  await_ring(member);
  for (int index = member.first; index < member.end;
       index += member.step, place = product.order[index]) {
    double sums[Block::down][Block::across * 2][4] = {};
    const auto take_steps = [&](auto count) {
      // A warp that has its tensor core to itself must read ahead to keep it busy.
      constexpr int ahead = Block::consumer_warps == 4 ? count - 1 : 0;
      typename RingReader<Block>::Tiles tiles[count];
#pragma unroll
      for (int i = 0; i < count + ahead; ++i) {
        if (i < count) tiles[i] = ring.acquire();
        if (i >= ahead) multiply_step(of_a, tiles[i - ahead].a, of_b, tiles[i - ahead].b, sums);
      }
      finish_reads();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < count; ++i) ring.release();
    };
#pragma unroll 1
    for (int odd = place.steps % Block::steps_at_once; odd > 0; --odd) {
      take_steps(std::integral_constant<int, 1>{});
    }
#pragma unroll 1
    for (int left = place.steps / Block::steps_at_once; left > 0; --left) {
      take_steps(std::integral_constant<int, Block::steps_at_once>{});
    }
    if constexpr (Block::can_pair) {
      auto& flat = reinterpret_cast<double(&)[sizeof sums / sizeof(double)]>(sums);
      if (product.paired && !add_pair_sums<Block>(member, shared, flat, warp)) return;
    }
    const int2 corner = member.corner<Block>(product, place);
    store_sums(product.output, sums, shared.staged[warp], corner.y + a_group * group_lines,
               corner.x + b_group * group_lines, place.split);
  }
}

template <class Block>
HopperKernel f64_kernel(double efficiency) {
  return {{.rows = Block::rows,
           .cols = Block::cols,
           .depth = Block::depth,
           .efficiency = efficiency,
           .store_cost = 2,
           .can_pair = Block::can_pair},
          Block::threads,
          sizeof(typename Block::Shared),
          f64_gemm<Block>};
}

}  // namespace

KernelChoice choose_hopper_f64(const GpuTraits& gpu, const GemmOp& op) {
  const std::vector kernels = {
      f64_kernel<F64Block<128, 128, 2, 4>>(0.97), f64_kernel<F64Block<128, 96, 4, 2>>(0.95),
      f64_kernel<F64Block<128, 64, 4, 2>>(0.93),  f64_kernel<F64Block<64, 96, 4, 2>>(0.92),
      f64_kernel<F64Block<64, 64, 2, 4>>(0.87),   f64_kernel<F64Block<64, 32, 4, 2>>(0.8),
      f64_kernel<F64Block<32, 32, 2, 2>>(0.65)};
  const Tiling tiling = choose_tiling(gpu, size_of_product(op), shapes_of(kernels),
                                      {.products_per_cycle = 128,
                                       .operand_bytes = 8,
                                       .sum_bytes = 8,
                                       .clusters = true,
                                       .throttles = false});
  return hopper_choice(gpu, op, kernels[tiling.shape], tiling);
}

}  // namespace gemmate::gpu
