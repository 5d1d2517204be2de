#include "train/network.h"

#include "core/numbers.h"

namespace gemmate {
namespace {

// ReLU's slope, dropout included, can be read off its output.
bool keeps_slopes(const NetworkSpec& spec) {
  return spec.trainable && spec.activation != Activation::relu;
}

}  // namespace

double NetworkSpec::parameter_count() const {
  double count = 0;
  for (std::size_t i = 1; i < widths.size(); ++i) {
    count +=
        (static_cast<double>(widths[i - 1]) + 1) * (static_cast<double>(widths[i]) + row_padding);
  }
  return count;
}

double NetworkSpec::bytes_per_row() const {
  double values = 0;
  for (const std::int64_t width : widths) values += static_cast<double>(width) + row_padding;
  const int copies = 1 + (trainable ? 1 : 0) + (keeps_slopes(*this) ? 1 : 0);
  return values * copies * static_cast<double>(size_of(storage_type(precision)));
}

Network::Network(Engine& engine, NetworkSpec spec, std::int64_t capacity,
                 const ReplicaStorage& storage)
    : engine_(engine),
      spec_(std::move(spec)),
      layout_(spec_.widths),
      capacity_(capacity),
      weights_(engine.device, *engine.stream, layout_, accumulator_type(spec_.precision),
               storage.weights) {
  const DType operand = storage_type(spec_.precision);
  const DType real = accumulator_type(spec_.precision);
  if (operand != real) cast_weights_.emplace(engine.device, *engine.stream, layout_, operand);
  if (spec_.trainable) {
    gradients_.emplace(engine.device, *engine.stream, layout_, real, storage.gradients);
  }
  for (int level = 0; level <= layout_.layers(); ++level) {
    const bool last = level == layout_.layers();
    const auto allocate = [&](bool needed, DType type) {
      const std::int64_t values = capacity * round_up(spec_.widths[level], row_padding);
      return needed ? engine.device.allocate(values * size_of(type)) : Buffer();
    };
    activations_.push_back(allocate(true, last ? real : operand));
    slopes_.push_back(allocate(keeps_slopes(spec_) && level > 0 && !last, operand));
    deltas_.push_back(allocate(spec_.trainable && level > 0, operand));
  }
}

void Network::refresh_cast_weights() {
  if (cast_weights_) engine_.stream->run(ConvertOp{weights_.all(), cast_weights_->all()});
}

MatrixView Network::view(const Buffer& buffer, int level, std::int64_t rows) const {
  const std::int64_t width = spec_.widths[level];
  return {buffer.get(), storage_type(spec_.precision), rows,
          width,        round_up(width, row_padding),  1};
}

MatrixView Network::outputs(std::int64_t rows) const {
  MatrixView outputs = view(activations_.back(), layout_.layers(), rows);
  outputs.type = accumulator_type(spec_.precision);
  return outputs;
}

ConstMatrixView Network::layer_input(const PassInput& input, int layer) const {
  return view(activations_[layer], layer, input.rows);
}

ConstMatrixView Network::operand_weight(int layer) const {
  return (cast_weights_ ? *cast_weights_ : weights_).weight(layer);
}

// Deltas are those of the summed loss, and 1 / rows is applied to the weight gradients, in float32.
// That, and this factor, keep them inside f16's range. Squared error has no bound to scale up from.
double Network::loss_scale() const {
  return spec_.precision == Precision::f16 && spec_.loss == Loss::cross_entropy ? 256 : 1;
}

void Network::add_forward(Program& program, const PassInput& input, bool training) const {
  program.add(input.delivery.gather.part(input.first_row, view(activations_[0], 0, input.rows)));
  for (int layer = 0; layer < layout_.layers(); ++layer) {
    GemmOp op{layer_input(input, layer), operand_weight(layer), outputs(input.rows),
              spec_.precision};
    op.epilogue.bias = weights_.bias(layer).data;
    if (layer + 1 < layout_.layers()) {
      op.c = view(activations_[layer + 1], layer + 1, input.rows);
      op.epilogue.activation = spec_.activation;
      if (training) {
        op.epilogue.dropout = static_cast<float>(spec_.dropout);
        op.epilogue.step = input.delivery.scalars + input.index;
        op.epilogue.layer = layer;
        op.epilogue.slope = slopes_[layer + 1].get();
      }
    }
    program.add(op);
  }
}

void Network::add_loss(Program& program, const PassInput& input, bool training,
                       LossTotals* totals) const {
  program.add(LossOp{
      .loss = spec_.loss,
      .outputs = outputs(input.rows),
      .targets = input.delivery.targets + input.first_row * input.delivery.target_bytes,
      .gradient = training ? view(deltas_.back(), layout_.layers(), input.rows) : MatrixView{},
      .gradient_scale = loss_scale(),
      .totals = totals});
}

void Network::add_backward(Program& program, const PassInput& input, int layer,
                           std::int64_t step_rows, bool accumulate) const {
  const int level = layer + 1;
  const MatrixView delta = view(deltas_[level], level, input.rows);
  if (level < layout_.layers()) {
    GemmOp op{view(deltas_[level + 1], level + 1, input.rows), operand_weight(level).transposed(),
              delta, spec_.precision};
    op.epilogue.gate = slopes_[level] ? Gate::multiply : Gate::positive;
    op.epilogue.saved = (slopes_[level] ? slopes_ : activations_)[level].get();
    op.epilogue.gate_scale = 1 / (1 - double{static_cast<float>(spec_.dropout)});
    program.add(op);
  }
  const double alpha = 1 / (loss_scale() * static_cast<double>(step_rows));
  const double beta = accumulate ? 1 : 0;
  program.add(GemmOp{layer_input(input, layer).transposed(), delta, gradients_->weight(layer),
                     spec_.precision, Epilogue{.alpha = alpha, .beta = beta}});
  program.add(ColumnSumOp{delta, gradients_->bias(layer).data, alpha, beta});
}

}  // namespace gemmate
