#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "backends/cpu/instruction_set.h"
#include "backends/cpu/simd/lanes.h"
#include "backends/cpu/simd/pack.h"
#include "backends/cpu/simd/strip.h"

namespace gemmate::cpu {

/// The micro-kernel for a C of few columns, which would leave most of a tile's lanes empty.
/// Its vectors run along the depth instead. A is row-major, and B is packed column by column.
template <class Simd>
class Dots {
  using Real = typename Simd::Real;
  using Vector = typename Simd::Vector;
  static constexpr int lanes = Simd::lanes;

 public:
  static constexpr int rows = 16;
  static constexpr int width = 2 * lanes;

  static void pack_b(const ConstMatrixView& from, void* to, std::int64_t /*width*/) {
    pack_panels<Simd>(
        {from.data, from.type, from.cols, from.rows, from.col_stride, from.row_stride}, to,
        round_up(from.rows, lanes));
  }

  /// The strip is at most `width` wide.
  static void multiply(const Strip& strip) {
    // One vector for each element of C.
    Vector partial[rows * width + lanes];
    if constexpr (std::is_same_v<Real, float>) {
      if (strip.a_type == DType::bf16) multiply_groups<BFloat16>(strip, partial);
      if (strip.a_type == DType::f16) multiply_groups<Half>(strip, partial);
    }
    if (strip.a_type == dtype_of<Real>()) multiply_groups<Real>(strip, partial);

    // Transposed, a square of vectors adds up to the totals of all of them.
    const std::int64_t elements = strip.rows * strip.cols;
    alignas(64) Real sums[rows * width + 2 * lanes];
    std::fill_n(partial + elements, lanes, Vector{});
    std::int64_t first = 0;
    for (; first < elements; first += lanes) {
      Vector square[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) square[i] = partial[first + i];
      Simd::transpose(square);
#pragma GCC unroll 16
      for (int i = lanes - 1; i > 0; --i) square[(i - 1) / 2] += square[i];
      Simd::store(sums + first, square[0]);
    }
    Simd::store(sums + first, Vector{});
    if (strip.cols > lanes) return store_tile<Simd, 2>(strip, sums, strip.cols, 0);
    store_tile<Simd, 1>(strip, sums, strip.cols, 0);
  }

 private:
  static constexpr int most_cols = 5;

  template <class A>
  static void multiply_groups(const Strip& strip, Vector* partial) {
    const auto* b = static_cast<const Real*>(strip.b);
    const std::int64_t b_stride = round_up(strip.depth, lanes);
    // Groups of columns as equal as they can be, since a narrow one waits on its own sums.
    for (std::int64_t col = 0, groups = ceil_div(strip.cols, most_cols); groups > 0; --groups) {
      const std::int64_t count = ceil_div(strip.cols - col, groups);
      multiply_columns<A, most_cols>(strip, b + col * b_stride, b_stride, count, partial + col);
      col += count;
    }
  }

  template <class A, int Cols>
  static void multiply_columns(const Strip& strip, const Real* b, std::int64_t b_stride,
                               std::int64_t count, Vector* out) {
    if constexpr (Cols > 1) {
      if (count < Cols) return multiply_columns<A, Cols - 1>(strip, b, b_stride, count, out);
    }
    constexpr int group = Cols > 2 ? 2 : 4;
    for (std::int64_t row = 0; row < strip.rows; row += group) {
      // Rows beyond the strip repeat its last, and land in spare rows.
      const A* a[group];
      for (int i = 0; i < group; ++i) {
        a[i] =
            static_cast<const A*>(strip.a) + std::min(row + i, strip.rows - 1) * strip.a_row_stride;
      }
      multiply_group<group, Cols>(a, b, b_stride, strip.depth, out + row * strip.cols, strip.cols);
    }
  }

  template <int Rows, int Cols, class A>
  [[gnu::always_inline]] static void multiply_group(const A* const* a, const Real* b,
                                                    std::int64_t b_stride, std::int64_t depth,
                                                    Vector* out, std::int64_t out_stride) {
    Vector sums[Cols][Rows];
    const std::int64_t whole = depth / lanes * lanes;
    for (int i = 0; i < Rows; ++i) {
      const Vector tail = whole < depth ? Lanes<Simd>::load(a[i] + whole, depth - whole) : Vector{};
      for (int j = 0; j < Cols; ++j)
        sums[j][i] = whole < depth ? tail * Simd::load(b + j * b_stride + whole) : Vector{};
    }
    for (std::int64_t k = 0; k < whole; k += lanes) {
      for (int j = 0; j < Cols; ++j) {
        const Vector column = Simd::in_register(Simd::load(b + j * b_stride + k));
        for (int i = 0; i < Rows; ++i)
          sums[j][i] = Simd::fma(Lanes<Simd>::load(a[i] + k, lanes), column, sums[j][i]);
      }
    }
    for (int j = 0; j < Cols; ++j) {
      for (int i = 0; i < Rows; ++i) out[i * out_stride + j] = sums[j][i];
    }
  }
};

}  // namespace gemmate::cpu
