#pragma once

#include "backends/gpu/nvidia/gemm/fragments.cuh"

namespace gemmate::gpu {

/// Whether a DeferredStore of `type` can serve `output`.
inline bool can_defer(const Output& output, DType type) {
  const Epilogue& epilogue = output.epilogue;
  return output.c.type == type && output.simple && output.aligned && output.split_stride == 0 &&
         rows_aligned(output.c, 16) && output.c.cols % 8 == 0 && epilogue.beta == 0 &&
         (epilogue.gate == Gate::none || (epilogue.gate == Gate::positive && size_of(type) == 2));
}

/// A warp's 16 rows of a finished tile of C. They wait in spare registers, from where they leave a
/// piece at a time while the tensor cores work on the next tile.
template <class T, int Cols>
class DeferredStore {
  static constexpr int piece_cols = 128 / sizeof(T);
  static constexpr int piece_words = 16;
  static constexpr int words = Cols * piece_words / piece_cols;
  static constexpr int row_chunks = 8 + 1;  // of 16 bytes; the last spreads the banks
  static_assert(16 * row_chunks * sizeof(uint4) <= sizeof(Patch<float>));

 public:
  __device__ DeferredStore(const Output& output, Patch<float>& patch)
      : output_(output), patch_(reinterpret_cast<uint4*>(patch)) {}

  __device__ bool pending() const { return chosen_ != 0; }

  /// Applies all of the epilogue but the gate's test.
  __device__ void hold(float (&sums)[Cols / 2], int top, int left) {
    const Epilogue& epilogue = output_.epilogue;
    const auto scale = [&](double factor) {
      if (factor == 1) return;
#pragma unroll
      for (float& sum : sums) sum *= static_cast<float>(factor);
    };
    scale(epilogue.alpha);
    if (epilogue.bias != nullptr) {
      const auto* bias = static_cast<const float2*>(epilogue.bias) + left / 2 + threadIdx.x % 4;
      const int cols_left = static_cast<int>(output_.c.cols) - left;
#pragma unroll
      for (int i = 0; i < Cols / 8; ++i) {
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
#pragma unroll
    for (int i = 0; i < words; ++i) {
      if constexpr (sizeof(T) == 4) {
        words_[i] = __float_as_uint(sums[i]);
      } else {
        words_[i] = rounded_pair(sums[2 * i], sums[2 * i + 1]);
      }
    }
    const int row = top + threadIdx.x % 32 / 8;
    const int col = left + threadIdx.x % 8 * (piece_cols / 8);
    offset_ = row * output_.c.row_stride + col;
    rows_left_ = static_cast<int>(output_.c.rows) - row;
    cols_left_ = min(static_cast<int>(output_.c.cols), left + Cols) - col;
    chosen_ = 1;
  }

  /// Tells the compiler that the registers are free while a tile is stored in another way.
  __device__ void forget() {
#pragma unroll
    for (unsigned& word : words_) word = 0;
  }

  __device__ void store_piece() {
    // Hidden from the compiler, which would keep all that follows from it in registers.
    unsigned lane = threadIdx.x % 32;
    asm volatile("" : "+r"(lane));
#pragma unroll
    for (int i = 0; i < words; i += 4) {
      if ((chosen_ & 1U << i / piece_words) == 0) continue;
      if constexpr (sizeof(T) == 4) {
        uint2* const pair =
            reinterpret_cast<uint2*>(patch_ + lane / 4 * row_chunks) + i % piece_words + lane % 4;
        pair[0] = {words_[i], words_[i + 1]};
        pair[8 * row_chunks * 2] = {words_[i + 2], words_[i + 3]};
        continue;
      }
      const uint4* row = patch_ + lane % 16 * row_chunks + lane / 16 + i % piece_words / 2;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(row)),
                   "r"(words_[i]), "r"(words_[i + 1]), "r"(words_[i + 2]), "r"(words_[i + 3])
                   : "memory");
    }
    __syncwarp();

    // Each lane has 16 bytes in every fourth row.
    const auto exists = [&](int i) { return cols_left_ > 0 && i * 4 < rows_left_; };
    const auto chunk = [&](const void* matrix, int i) {
      const T* first = static_cast<const T*>(matrix) + offset_ + i * 4 * output_.c.row_stride;
      return reinterpret_cast<uint4*>(const_cast<T*>(first));
    };
    const bool gated = sizeof(T) == 2 && output_.epilogue.gate == Gate::positive;
    uint4 saved[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (gated && exists(i)) saved[i] = *chunk(output_.epilogue.saved, i);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint4 x = patch_[(lane / 8 + i * 4) * row_chunks + lane % 8];
      if (gated) {
        x = {x.x & positive(saved[i].x), x.y & positive(saved[i].y), x.z & positive(saved[i].z),
             x.w & positive(saved[i].w)};
      }
      if (exists(i)) *chunk(output_.c.data, i) = x;
    }
    __syncwarp();
    offset_ += piece_cols;
    cols_left_ -= piece_cols;
    chosen_ = chosen_ * 2 % (1U << ceil_div(Cols, piece_cols));
  }

 private:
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

  const Output& output_;
  uint4* patch_;
  unsigned words_[words];
  unsigned chosen_ = 0;  ///< the bit of the next piece
  std::int64_t offset_ = 0;
  int rows_left_ = 0;
  int cols_left_ = 0;
};

}  // namespace gemmate::gpu
