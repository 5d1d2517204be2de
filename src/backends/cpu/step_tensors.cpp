#include "backends/cpu/step_tensors.h"

#include <algorithm>
#include <functional>

#include "core/numbers.h"

namespace gemmate::cpu {
namespace {

// An odd number of cache lines: a panel's rows then fall in different cache sets.
std::int64_t stride_of(std::int64_t width) { return (ceil_div(width, 16) | 1) * 16; }

}  // namespace

StepTensors::StepTensors(Device& device, const WholeStepOp& op, int partials)
    : op_(op), widths_{op.layers.front().inputs} {
  for (const DenseLayer& layer : op.layers) widths_.push_back(layer.outputs);
  for (std::size_t level = 0; level < widths_.size(); ++level) {
    const auto allocate = [&](bool needed) {
      const std::int64_t values = op.most_rows * stride_of(widths_[level]);
      return needed ? device.allocate(values * size_of(DType::f32)) : Buffer();
    };
    const bool hidden = level > 0 && level < op.layers.size();
    activations_.push_back(allocate(true));
    // ReLU's slope, dropout included, can be read off its output.
    slopes_.push_back(allocate(hidden && op.activation != Activation::relu));
    deltas_.push_back(allocate(level > 0));
    for (int part = 0; level == 1 && part < partials; ++part) partials_.push_back(allocate(true));
  }
}

MatrixView StepTensors::view(const Buffer& buffer, int level, Range rows) const {
  const std::int64_t width = widths_[level];
  const MatrixView all = {buffer.get(), DType::f32, op_.most_rows, width, stride_of(width)};
  return all.block(rows.first, 0, rows.count, width);
}

MatrixView StepTensors::weights(const void* flat, int layer) const {
  const auto [inputs, outputs, stride, start] = op_.layers[layer];
  return {static_cast<float*>(const_cast<void*>(flat)) + start, DType::f32, inputs, outputs,
          stride};
}

GemmOp StepTensors::forward(int layer, Range rows, const StepScalars* step) const {
  const MatrixView weight = weights(op_.optimizer.weights, layer);
  GemmOp op = {activations(layer, rows), weight, activations(layer + 1, rows)};
  op.epilogue.bias = weight.block(weight.rows, 0, 1, weight.cols).data;
  if (layer + 1 == std::ssize(op_.layers)) return op;
  op.epilogue.activation = op_.activation;
  op.epilogue.dropout = op_.dropout;
  op.epilogue.step = step;
  op.epilogue.layer = layer;
  if (slopes_[layer + 1]) op.epilogue.slope = view(slopes_[layer + 1], layer + 1, rows).data;
  return op;
}

GemmOp StepTensors::partial_forward(int part, Range inputs, std::int64_t rows) const {
  return {activations(0, {0, rows}).block(0, inputs.first, rows, inputs.count),
          weights(op_.optimizer.weights, 0).block(inputs.first, 0, inputs.count, widths_[1]),
          view(partials_[part], 1, {0, rows})};
}

MatrixView StepTensors::add_partials(int part, Range rows) const {
  const MatrixView sums = view(partials_[part], 1, rows);
  for (const Buffer& other : partials_) {
    if (&other == &partials_[part]) continue;
    const auto* from = static_cast<const float*>(view(other, 1, rows).data);
    auto* to = static_cast<float*>(sums.data);
    for (std::int64_t at = 0; at < sums.rows * sums.row_stride; at += sums.row_stride) {
      std::transform(to + at, to + at + sums.cols, from + at, to + at, std::plus());
    }
  }
  return sums;
}

GemmOp StepTensors::backward(int layer, Range rows) const {
  GemmOp op = {deltas(layer + 1, rows), weights(op_.optimizer.weights, layer).transposed(),
               deltas(layer, rows)};
  op.epilogue.gate = slopes_[layer] ? Gate::multiply : Gate::positive;
  op.epilogue.saved = view((slopes_[layer] ? slopes_ : activations_)[layer], layer, rows).data;
  op.epilogue.gate_scale = 1 / (1 - double{op_.dropout});
  return op;
}

GemmOp StepTensors::gradient(int layer, Range inputs, std::int64_t rows) const {
  const MatrixView all = weights(op_.optimizer.gradients, layer);
  return {activations(layer, {0, rows}).transposed().block(inputs.first, 0, inputs.count, rows),
          deltas(layer + 1, {0, rows}), all.block(inputs.first, 0, inputs.count, all.cols)};
}

}  // namespace gemmate::cpu
