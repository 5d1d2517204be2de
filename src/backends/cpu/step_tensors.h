#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/team.h"
#include "device/whole_step.h"

namespace gemmate::cpu {

/// The activations and deltas of a float32 step, and its products over any rows of them.
/// Level 0 is the input, and level i + 1 is the output of layer i.
class StepTensors {
 public:
  /// `partials` is the number of parts into which the first layer's sums are split, or 0.
  StepTensors(Device& device, const WholeStepOp& op, int partials);

  MatrixView activations(int level, Range rows) const {
    return view(activations_[level], level, rows);
  }
  MatrixView deltas(int level, Range rows) const { return view(deltas_[level], level, rows); }

  /// `step` has the global position of the first of these rows.
  GemmOp forward(int layer, Range rows, const StepScalars* step) const;
  /// What some of the inputs add to the first layer's sums, for the batch's `rows`.
  GemmOp partial_forward(int part, Range inputs, std::int64_t rows) const;
  /// Adds these rows of all other parts' sums to this part's, and returns them.
  MatrixView add_partials(int part, Range rows) const;
  /// From the deltas of the layer's output to those of its input.
  GemmOp backward(int layer, Range rows) const;
  /// Of the weights of some of the layer's inputs, summed over the batch's `rows`.
  GemmOp gradient(int layer, Range inputs, std::int64_t rows) const;

 private:
  MatrixView view(const Buffer& buffer, int level, Range rows) const;
  MatrixView weights(const void* flat, int layer) const;

  const WholeStepOp& op_;
  std::vector<std::int64_t> widths_;
  std::vector<Buffer> activations_;
  std::vector<Buffer> slopes_;
  std::vector<Buffer> deltas_;
  std::vector<Buffer> partials_;
};

}  // namespace gemmate::cpu
