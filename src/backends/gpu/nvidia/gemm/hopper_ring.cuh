#pragma once

// The Hopper kernel's arguments and its ring of tiles: who fills each stage, and how it is handed
// on.

#include "backends/gpu/nvidia/gemm/tma.cuh"
#include "backends/gpu/nvidia/gemm/wgmma.cuh"

namespace gemmate::gpu {

struct HopperOperand {
  CUtensorMap planes[3];    ///< the matrix, or its parts
  const unsigned* largest;  ///< see PlanarOperand
  int boxes;                ///< of one plane, that one block copies in a step
  int box_rows;             ///< what one copy brings
  bool k_major;
};

struct HopperProduct {
  HopperOperand a;
  HopperOperand b;
  TileOrder order;  ///< of clusters
  int cluster_rows;
  int cluster_cols;
  int depth;  ///< k
  bool defer;
  Output output;
};

/// A's map gathers these patches.
struct HopperPatchProduct : HopperProduct {
  Patches patches;
};

/// With two planes of Half or three of BFloat16, the product is that of split f32 operands.
template <class T, int Planes, int Rows, int Cols>
struct HopperBlock {
  using Element = T;
  using Storage = std::conditional_t<(Planes > 1), float, T>;
  static constexpr int planes = Planes;
  static constexpr int rows = Rows;
  static constexpr int cols = Cols;
  static constexpr int depth = 128 / sizeof(T);
  static constexpr int consumer_warps = Rows / 16;
  /// Whether its registers have room for a finished tile beside the next one's sums.
  static constexpr bool holds_sums = sizeof(Storage) == 2 || (Planes == 1 && Cols <= 192);
  static constexpr int threads = (consumer_warps + 4) * 32;
  /// A B that does not run along k comes in whole boxes of 64 lines.
  static constexpr int spare_lines = -Cols & 63;
  static constexpr int plane_bytes = (Rows + Cols + spare_lines) * 128;
  static constexpr int most_boxes = plane_bytes * Planes / box_bytes;  ///< that fill a stage
  static constexpr int stage_bytes = Planes * plane_bytes;
  static constexpr int stages = (Planes > 1 ? 192 : 208) * 1024 / stage_bytes;

  union WarpScratch {
    Patch<float> patch;
    uint4 tops[Planes > 1 ? Cols / 16 : 1][32];  ///< see sum_split_tile
  };
  struct Shared {
    char ring[stages][stage_bytes];  // First, because the swizzle repeats every 1024 bytes.
    WarpScratch scratch[consumer_warps];
    Barrier full[stages];
    Barrier empty[stages];
  };
  static constexpr int shared_bytes = sizeof(Shared);
  static_assert(shared_bytes <= 227 * 1024);
};

/// A block's place in its cluster, and the cluster's share of the work.
struct Membership {
  unsigned size;
  unsigned row;
  unsigned col;
  int first;
  int step;
  int end;

  __device__ explicit Membership(const HopperProduct& product) {
    // A cluster's sides are 1 or 2.
    const unsigned row_bits = product.cluster_rows - 1;
    const unsigned bits = row_bits + product.cluster_cols - 1;
    size = 1 << bits;
    row = blockIdx.x & row_bits;
    col = (blockIdx.x & (size - 1)) >> row_bits;
    first = blockIdx.x >> bits;
    step = gridDim.x >> bits;
    end = product.order.count();
  }

  template <class Block>
  __device__ int2 corner(const HopperProduct& product, const TilePlace& place) const {
    return {static_cast<int>(place.col * product.cluster_cols + col) * Block::cols,
            static_cast<int>(place.row * product.cluster_rows + row) * Block::rows};
  }
};

/// A tile begins with its last step of k, which may be a partial one.
template <class Block>
__device__ __forceinline__ int last_k(const TilePlace& place) {
  return (place.first_step + place.steps - 1) * Block::depth;
}

/// The quarters of that step that hold something.
template <class Block>
__device__ __forceinline__ int last_slices(const HopperProduct& product, const TilePlace& place) {
  return min((product.depth - last_k<Block>(place) - 1) / (Block::depth / 4) + 1, 4);
}

/// One of the copies that fill each stage: a box of one plane of A or B.
template <class Block>
class BoxCopy {
 public:
  BoxCopy() = default;
  __device__ BoxCopy(const HopperProduct& product, const Membership& member, int box) {
    const int plane = box % Block::planes;
    box /= Block::planes;
    of_a_ = box < product.a.boxes;
    if (!of_a_) box -= product.a.boxes;
    const HopperOperand& operand = of_a_ ? product.a : product.b;
    exists_ = box < operand.boxes;
    map_ = &operand.planes[plane];
    k_major_ = operand.k_major;
    // Blocks in one row of a cluster each load a part of A for all, and those in one column of B.
    const unsigned same_row = (1 | 1 << product.cluster_rows) << member.row;
    const unsigned same_col = 3 << member.col * 2;
    const int parts = of_a_ ? product.cluster_cols : product.cluster_rows;
    sharers_ = parts == 1 ? 0 : of_a_ ? same_row : same_col;
    tile_row_ = ((of_a_ ? member.col : member.row) * operand.boxes + box) * operand.box_rows;
    offset_ = plane * Block::plane_bytes + ((of_a_ ? 0 : Block::rows) + tile_row_) * 128;
  }

  __device__ void aim(int2 corner) {
    line_ = (of_a_ ? corner.y : corner.x) + (k_major_ ? tile_row_ : tile_row_ & -Block::depth);
  }

  __device__ void start(unsigned stage, int k, const Barrier& landed) const {
    if (!exists_) return;
    copy_box(stage + offset_, *map_, k_major_ ? line_ : k + (tile_row_ & (Block::depth - 1)),
             k_major_ ? k : line_, landed, sharers_);
  }

  __device__ void start(unsigned stage, int k, const Barrier& landed,
                        const Patches& patches) const {
    if (!of_a_) return start(stage, k, landed);
    copy_patches(stage + offset_, *map_, patches.origin(k_major_ ? line_ : k + (tile_row_ & 63)),
                 patches.tap(k_major_ ? k : line_), landed, sharers_);
  }

 private:
  const CUtensorMap* map_;
  bool exists_, of_a_, k_major_;
  unsigned sharers_, offset_;
  int tile_row_, line_;
};

/// `Warps` share the copies that fill a stage. One warp for all would take longer to issue them
/// than the tensor cores take for a small tile.
template <class Block, int Warps = 4, class Arguments>
__device__ __forceinline__ void produce(const Arguments& product, const Membership& member,
                                        typename Block::Shared& shared, int warp) {
  constexpr int each = ceil_div(Block::most_boxes, Warps);
  BoxCopy<Block> copies[each];
#pragma unroll
  for (int i = 0; i < each; ++i) copies[i] = {product, member, warp + i * Warps};
  const bool expects = warp == 0;
  const int bytes = Block::stage_bytes - (product.b.k_major ? Block::spare_lines * 128 : 0);
  if (warp >= Block::planes * (product.a.boxes + product.b.boxes)) return;
  RingCursor<Block::stages> cursor;
  // Every other tile runs backwards, and so begins with what the last wave left in the L2 cache.
  int k_step = Block::depth;
  for (int index = member.first; index < member.end; index += member.step) {
    const TilePlace place = product.order[index];
    for (BoxCopy<Block>& copy : copies) copy.aim(member.corner<Block>(product, place));
    int k = last_k<Block>(place);
    int next_k = k_step > 0 ? place.first_step * Block::depth : k - Block::depth;
#pragma unroll 1
    for (int step = 0; step < place.steps; ++step, k = next_k, next_k += k_step, cursor.advance()) {
      Barrier& full = shared.full[cursor.stage];
      shared.empty[cursor.stage].wait(cursor.parity ^ 1);
#pragma unroll
      for (int i = 0; i < each; ++i) {
        const unsigned stage = shared_address(shared.ring[cursor.stage]);
        if constexpr (std::is_same_v<Arguments, HopperPatchProduct>) {
          static_assert(Block::rows <= Warps * 64, "only a warp's first copy may be of A");
          i == 0 ? copies[i].start(stage, k, full, product.patches)
                 : copies[i].start(stage, k, full);
        } else {
          copies[i].start(stage, k, full);
        }
      }
      if (expects) full.expect(bytes);
    }
    k_step = -k_step;
  }
  // The other blocks arrive at this one's barriers, so it must outlive their last arrival.
#pragma unroll 1
  for (int stage = 0; expects && member.size > 1 && stage < Block::stages; ++stage) {
    shared.empty[cursor.stage].wait(cursor.parity ^ 1);
    cursor.advance();
  }
}

/// The start of a kernel, for all its threads. It ends when the kernel before has.
template <class Block>
__device__ __forceinline__ void open_ring(const HopperProduct& product, const Membership& member,
                                          typename Block::Shared& shared, int warp) {
  if (warp == 0 && elect_one()) {
#pragma unroll
    for (int stage = 0; stage < Block::stages; ++stage) {
      shared.full[stage].initialize(1);
      shared.empty[stage].initialize(Block::consumer_warps * member.size);
    }
    publish_barriers();
  } else if (warp == 1 && elect_one()) {
    prefetch_map(product.a.planes[0]);
    prefetch_map(product.b.planes[0]);
  }
  synchronize(member.size > 1);
  await_previous_kernel();
}

/// Three groups of warps start with 168 registers each. The producers give most of theirs up.
template <class Block>
constexpr bool trades_registers = Block::consumer_warps > 4;

template <class Block, class Arguments>
__device__ __forceinline__ void run_producer(const Arguments& product, const Membership& member,
                                             typename Block::Shared& shared, int warp) {
  if constexpr (trades_registers<Block>) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  if (elect_one()) produce<Block>(product, member, shared, warp % 4);
}

/// A consumer warp's first step.
template <class Block>
__device__ __forceinline__ void take_registers() {
  if constexpr (trades_registers<Block>) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
}

/// A consumer warp's view of the ring.
template <class Block>
class RingReader {
 public:
  __device__ RingReader(typename Block::Shared& shared, unsigned cluster, int warp)
      : shared_(shared), cluster_(cluster), a_offset_(warp / 4 * box_bytes) {}

  struct Tiles {
    unsigned a;
    unsigned b;
  };

  __device__ Tiles acquire() {
    shared_.full[next_.stage].wait(next_.parity);
    const unsigned stage = shared_address(shared_.ring[next_.stage]);
    next_.advance();
    return {stage + a_offset_, stage + Block::rows * 128};
  }

  /// Hands the oldest stage back to every producer that writes to it.
  __device__ void release() {
    shared_.empty[oldest_].arrive_in(threadIdx.x % 32, cluster_);
    oldest_ = oldest_ + 1 < Block::stages ? oldest_ + 1 : 0;
  }

 private:
  typename Block::Shared& shared_;
  unsigned cluster_;
  unsigned a_offset_;
  RingCursor<Block::stages> next_;
  unsigned oldest_ = 0;
};

}  // namespace gemmate::gpu
