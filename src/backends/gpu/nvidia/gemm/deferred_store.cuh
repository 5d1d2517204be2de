#pragma once

#include "backends/gpu/nvidia/gemm/fragments.cuh"

namespace gemmate::gpu {

/// An Output as a DeferredStore needs it. The host works this out, since the tensor cores idle
/// while a warp does.
struct DeferredOutput {
  char* c = nullptr;  ///< null if the output needs store_fragments
  std::int64_t row_bytes = 0;
  std::int64_t split_bytes = 0;
  std::int64_t saved_offset = 0;  ///< from C, in bytes
  int rows = 0;
  int cols = 0;
  bool in_f32 = false;
  bool plain = false;  ///< the sums are only rounded
  bool gated = false;
  bool transposed = false;  ///< C has a row for each column of sums; in 16 bits, with no bias

  DeferredOutput() = default;
  explicit DeferredOutput(const Output& output)
      : row_bytes(output.c.row_stride * size_of(output.c.type)),
        split_bytes(output.split_stride * size_of(output.c.type)),
        saved_offset(reinterpret_cast<std::intptr_t>(output.epilogue.saved) -
                     reinterpret_cast<std::intptr_t>(output.c.data)),
        rows(static_cast<int>(output.c.rows)),
        cols(static_cast<int>(output.c.cols)),
        in_f32(output.c.type == DType::f32),
        plain(output.epilogue.plain() && output.epilogue.alpha == 1),
        gated(output.epilogue.gate == Gate::positive) {
    if (output.simple && output.aligned && rows_aligned(output.c, 16) && cols % 8 == 0 &&
        output.epilogue.beta == 0 && (output.epilogue.gate == Gate::none || (gated && !in_f32))) {
      c = static_cast<char*>(output.c.data);
    }
  }
};

/// All of the epilogue that a DeferredStore serves but the gate's test, on a warp's 16 rows.
template <int Count>
__device__ __forceinline__ void apply_epilogue(const Output& output, float (&sums)[Count],
                                               int left) {
  const Epilogue& epilogue = output.epilogue;
  const auto scale = [&](double factor) {
    if (factor == 1) return;
#pragma unroll
    for (float& sum : sums) sum *= static_cast<float>(factor);
  };
  scale(epilogue.alpha);
  if (epilogue.bias != nullptr) {
    const auto* bias = static_cast<const float2*>(epilogue.bias) + left / 2 + threadIdx.x % 4;
    const int cols_left = static_cast<int>(output.c.cols) - left;
#pragma unroll
    for (int i = 0; i < Count / 4; ++i) {
      const float2 pair = i * 8 < cols_left ? bias[i * 4] : float2{};
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i * 4 + j] += j % 2 == 0 ? pair.x : pair.y;
    }
  }
  if (epilogue.activation == Activation::relu) {
#pragma unroll
    for (float& sum : sums) sum = activate(Activation::relu, sum).value;
  }
  if (epilogue.gate == Gate::positive) scale(epilogue.gate_scale);
}

/// A warp's 16 rows of a finished tile. They leave in pieces that are 128 bytes wide, which can
/// wait in spare registers while the tensor cores work on the next tile.
template <class T, int Cols>
class DeferredStore {
  static constexpr bool narrow = sizeof(T) == 2;
  static constexpr int piece_cols = 128 / sizeof(T);
  static constexpr int pieces = ceil_div(Cols, piece_cols);
  static constexpr int piece_words = 16;
  static constexpr int words = Cols * piece_words / piece_cols;
  /// A piece passes through the patch in chunks of 16 bytes, and each lane stores one from each
  /// quarter of it. The padding spreads the banks.
  static constexpr int row_chunks = narrow ? 9 : 10;
  static constexpr int quarter_chunks = 4 * row_chunks;
  static constexpr int transposed_col_chunks = 16 + 4;
  static_assert(4 * quarter_chunks * sizeof(uint4) <= sizeof(Patch<float>) && pieces <= 8);

 public:
  __device__ DeferredStore(const DeferredOutput& output, Patch<float>& patch) : output_(output) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned start = shared_address(patch);
    if (transposed()) {
      write_ = start + 16 * (lane / 8 % 2 * transposed_col_chunks + lane / 16 * 8 + lane % 8);
      read_ = start + 16 * (lane % 2 * transposed_col_chunks + lane / 2);
    } else {
      write_ = start + (narrow ? 16 * (lane % 16 * row_chunks + lane / 16)
                               : 16 * (lane / 4 * row_chunks) + 8 * (lane % 4));
      read_ = start + 16 * (lane / 8 * row_chunks + lane % 8);
    }
  }

  /// Leaves out the columns of sums before `first`.
  __device__ void hold(const float (&sums)[Cols / 2], int top, int left, int first, int split) {
#pragma unroll
    for (int i = 0; i < words; ++i) {
      if constexpr (narrow) {
        words_[i] = rounded_pair(sums[2 * i], sums[2 * i + 1]);
      } else {
        words_[i] = __float_as_uint(sums[i]);
      }
    }
    const int lane = threadIdx.x % 32;
    const int row = transposed() ? left + lane / 2 : top + lane / 8;
    const int col = transposed() ? top + lane % 2 * 8 : left + lane % 8 * (piece_cols / 8);
    if (transposed()) {
      const auto before = [&](int end) { return low_bits((end - row + 15) >> 4); };
      wanted_ = col < output_.cols ? before(min(output_.rows, left + Cols)) & ~before(first) : 0;
    } else {
      const auto before = [&](int end) {
        return low_bits((end - col + piece_cols - 1) >> (narrow ? 6 : 5) << 2);
      };
      wanted_ = (low_bits((output_.rows - row + 3) >> 2) & 0xF) * 0x11111111U &
                before(min(output_.cols, left + Cols)) & ~before(first);
    }
    target_ = output_.c + row * output_.row_bytes + col * sizeof(T);
    if constexpr (!narrow) target_ += split * output_.split_bytes;
    chosen_ = 1;
  }

  /// Tells the compiler that the registers are free while a tile is stored in another way.
  __device__ void forget() {
#pragma unroll
    for (unsigned& word : words_) word = 0;
  }

  __device__ void store_next_piece() {
    if (chosen_ != 0) store_piece();
  }

  __device__ void store_all() {
#pragma unroll 1
    while (chosen_ != 0) store_piece();
  }

 private:
  __device__ bool transposed() const { return narrow && output_.transposed; }

  __device__ void store_piece() {
    transposed() ? stage_chosen<true>() : stage_chosen<false>();
    __syncwarp();
    const std::int64_t step = output_.row_bytes << (transposed() ? 4 : 2);
    uint4 chunks[4] = {};
    if (narrow && output_.gated) {
      for_each_wanted(output_.saved_offset, step, [&](int i, uint4& saved) { chunks[i] = saved; });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 x = staged(i);
        chunks[i] = {x.x & positive(chunks[i].x), x.y & positive(chunks[i].y),
                     x.z & positive(chunks[i].z), x.w & positive(chunks[i].w)};
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) chunks[i] = staged(i);
    }
    for_each_wanted(0, step, [&](int i, uint4& target) { target = chunks[i]; });
    __syncwarp();
    target_ += transposed() ? 4 * step : 128;
    wanted_ >>= 4;
    chosen_ = chosen_ * 2 % (1U << pieces);
  }

  /// Registers cannot be indexed, so the piece picks its own out of the unrolled whole.
  template <bool Transposed>
  __device__ void stage_chosen() const {
#define GEMMATE_STORE_MATRICES(how, address)                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how                                        \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),                      \
               "r"(words_[i]), "r"(words_[i + 1]), "r"(words_[i + 2]), "r"(words_[i + 3]) \
               : "memory")

#pragma unroll
    for (int i = 0; i < words; i += 4) {
      if ((chosen_ & 1U << i / piece_words) == 0) continue;
      const int quarter = i % piece_words / 4;
      if constexpr (!narrow) {
        asm volatile(
            "st.shared.v2.b32 [%0], {%1, %2};\n\tst.shared.v2.b32 [%0 + %5], {%3, %4};" ::"r"(
                write_ + quarter * 32),
            "r"(words_[i]), "r"(words_[i + 1]), "r"(words_[i + 2]), "r"(words_[i + 3]),
            "n"(8 * row_chunks * 16)
            : "memory");
      } else if constexpr (Transposed) {
        GEMMATE_STORE_MATRICES(".trans", write_ + quarter * quarter_chunks * 16);
      } else {
        GEMMATE_STORE_MATRICES("", write_ + quarter * 32);
      }
    }
#undef GEMMATE_STORE_MATRICES
  }

  __device__ uint4 staged(int quarter) const {
    uint4 chunk;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                 : "r"(read_ + quarter * quarter_chunks * 16)
                 : "memory");
    return chunk;
  }

  template <class Visit>
  __device__ void for_each_wanted(std::int64_t offset, std::int64_t step,
                                  const Visit& visit) const {
    char* chunk = target_ + offset;
#pragma unroll
    for (int i = 0; i < 4; ++i, chunk += step) {
      if ((wanted_ & 1U << i) != 0) visit(i, *reinterpret_cast<uint4*>(chunk));
    }
  }

  /// The lowest `count` bits, for any count.
  __device__ static unsigned low_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }

  __device__ static unsigned rounded_pair(float first, float second) {
    unsigned pair;
    if constexpr (std::is_same_v<T, BFloat16>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
  }

  /// All ones in each half that is above zero.
  __device__ static unsigned positive(unsigned pair) {
    unsigned mask;
    if constexpr (std::is_same_v<T, BFloat16>) {
      asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(mask) : "r"(pair), "r"(0));
    } else {
      asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(pair), "r"(0));
    }
    return mask;
  }

  const DeferredOutput& output_;
  unsigned write_;  ///< this lane's places in the patch
  unsigned read_;
  unsigned words_[words];
  unsigned chosen_ = 0;  ///< the bit of the next piece
  unsigned wanted_ = 0;  ///< a bit for each of this lane's coming chunks that lies in C
  char* target_ = nullptr;
};

}  // namespace gemmate::gpu
