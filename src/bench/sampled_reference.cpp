#include "bench/sampled_reference.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/host.h"
#include "core/numbers.h"
#include "core/team.h"

namespace gemmate {
namespace {

template <class View>
View some_rows(View matrix, std::int64_t most) {
  // An odd step visits every place within a kernel's tiles.
  const std::int64_t step = ceil_div(matrix.rows, most) | 1;
  View rows = matrix.block((matrix.rows - 1) % step, 0, ceil_div(matrix.rows, step), matrix.cols);
  rows.row_stride *= step;
  return rows;
}

double unit_roundoff(DType type) {
  return type == DType::f64    ? 0x1p-53
         : type == DType::bf16 ? 0x1p-8
         : type == DType::f16  ? 0x1p-11
                               : 0x1p-24;
}

}  // namespace

SampledReference::SampledReference(Device& device, Stream& stream, const GemmOp& op,
                                   std::int64_t side)
    : device_(device),
      stream_(stream),
      op_{some_rows(op.a, side), some_rows(op.b.transposed(), side).transposed(),
          some_rows(some_rows(op.c, side).transposed(), side).transposed(), op.precision},
      exact_(op_.c.rows * op_.c.cols),
      magnitudes_(exact_.size()) {
  const std::vector<double> a = download(op_.a);
  const std::vector<double> b = download(op_.b);
  const std::int64_t depth = op_.a.cols;
  const std::int64_t cols = op_.c.cols;
  const auto sum_row = [&]<class Sum>(std::int64_t row, Sum) {
    std::vector<Sum> sums(cols);
    for (std::int64_t k = 0; k < depth; ++k) {
      for (std::int64_t col = 0; col < cols; ++col) {
        sums[col] += Sum{a[row * depth + k]} * b[k * cols + col];
        magnitudes_[row * cols + col] += std::abs(a[row * depth + k] * b[k * cols + col]);
      }
    }
    std::ranges::copy(sums, exact_.begin() + row * cols);
  };
  const int threads = op_.c.rows * cols * depth > 1 << 24 ? default_thread_count() : 1;
  cpu::run_team(threads, [&](const cpu::Team& team) {
    const cpu::Range rows = team.share(op_.c.rows);
    for (std::int64_t row = rows.first; row < rows.end(); ++row) {
      op.precision == Precision::f64 ? sum_row(row, 0.0L) : sum_row(row, 0.0);
    }
  });
}

std::vector<double> SampledReference::download(ConstMatrixView matrix) const {
  std::vector<double> values(matrix.rows * matrix.cols);
  const std::int64_t bytes = std::ssize(values) * size_of(DType::f64);
  const Buffer dense = device_.allocate(bytes);
  stream_.run(ConvertOp{matrix, {dense.get(), DType::f64, matrix.rows, matrix.cols, matrix.cols}});
  stream_.copy(values.data(), dense.get(), bytes);
  stream_.synchronize();
  return values;
}

ProductErrors SampledReference::errors() const {
  const std::vector<double> c = download(op_.c);
  double squares = 0;
  double largest = 0;
  for (std::size_t i = 0; i < c.size(); ++i) {
    const double error =
        c[i] == exact_[i] ? 0 : static_cast<double>(std::abs(c[i] - exact_[i]) / magnitudes_[i]);
    squares += error * error;
    largest = std::max(largest, error);
  }
  const double rms = std::sqrt(squares / static_cast<double>(c.size()));
  return {rms, std::isnan(rms) ? rms : largest};
}

double SampledReference::textbook_bound() const {
  // Twice the roundoff, for tensor cores that round toward zero and for the reference's own error.
  const double summing =
      2 * static_cast<double>(op_.a.cols + 1) * unit_roundoff(accumulator_type(op_.precision));
  const double cutting = op_.precision == Precision::tf32 ? 0x1p-9 : 0;
  // A short sum may be among f16's denormals, which are 2^-24 apart.
  double smallest = std::numeric_limits<double>::infinity();
  for (const double magnitude : magnitudes_) {
    if (magnitude > 0 && op_.c.type == DType::f16) smallest = std::min(smallest, magnitude);
  }
  return summing + cutting + unit_roundoff(op_.c.type) + 0x1p-25 / smallest;
}

}  // namespace gemmate
