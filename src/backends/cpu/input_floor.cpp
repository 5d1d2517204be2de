#include "backends/cpu/input_floor.h"

#include <algorithm>

#include "core/views.h"

namespace gemmate::cpu {

InputFloor::InputFloor(const ConstMatrixView& samples)
    : floors_(samples.cols), origins_(samples.cols), row_(samples.cols) {
  const std::int64_t rows = std::min<std::int64_t>(samples.rows, 128);
  std::vector<float> row(samples.cols);
  std::vector<float> least(samples.cols);
  std::vector<std::int64_t> counts(samples.cols);
  for (std::int64_t i = 0; i < rows; ++i) {
    copy_matrix(samples.block(i * samples.rows / rows, 0, 1, samples.cols),
                row_major(row.data(), 1, samples.cols));
    for (std::int64_t col = 0; col < samples.cols; ++col) {
      if (i == 0 || row[col] < least[col]) {
        least[col] = row[col];
        counts[col] = 0;
      }
      counts[col] += row[col] == least[col] ? 1 : 0;
    }
  }
  for (std::int64_t col = 0; col < samples.cols; ++col) {
    if (counts[col] < std::max<std::int64_t>(2, rows / 8)) continue;
    floors_[col] = least[col];
    density_ -= static_cast<double>(counts[col]) / static_cast<double>(rows * samples.cols);
  }
}

GatherOp InputFloor::take_apart(GatherOp gather) {
  const auto* mean = static_cast<const float*>(gather.mean);
  const auto* scale = static_cast<const float*>(gather.scale);
  for (std::size_t col = 0; col < floors_.size(); ++col) {
    origins_[col] = floors_[col].value_or(mean[col]);
    row_[col] = (origins_[col] - mean[col]) * scale[col];
  }
  gather.mean = origins_.data();
  return gather;
}

}  // namespace gemmate::cpu
