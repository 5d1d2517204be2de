#include "backends/gpu/fusions/claims.h"

#include <algorithm>
#include <utility>

#include "backends/gpu/fusions/pool_claims.h"
#include "device/self_test/known_answers.h"
#include "graph/memory_plan.h"

namespace gemmate::gpu {
namespace {

constexpr int fused_loss_nodes = 5;
static_assert(fused_loss_nodes <= fusion_window);

// Inside the fusion window, this means that they are one value.
bool same(ConstMatrixView a, ConstMatrixView b) {
  return a.data == b.data && a.type == b.type && a.rows == b.rows && a.cols == b.cols &&
         a.row_stride == b.row_stride && a.col_stride == b.col_stride;
}

bool sums_alike(const ColumnSumOp& sum, ConstMatrixView matrix, const Epilogue& scaling) {
  return same(sum.matrix, matrix) && scaling.plain() && sum.alpha == scaling.alpha &&
         sum.beta == scaling.beta;
}

// The loss; the last layer's bias, weight and input gradients; and the bias gradient before those.
std::optional<FusedLossOp> fused_loss_at(const Graph& graph, NodeRange range,
                                         const StepInputs& inputs) {
  const int end = range.first + fused_loss_nodes;
  const auto loss = graph.kernel_as<LossOp>(range.first, inputs);
  if (!loss || loss->label_smoothing > 0 || end > range.end) return std::nullopt;
  const auto bias = graph.kernel_as<ColumnSumOp>(range.first + 1, inputs);
  const auto weight = graph.kernel_as<GemmOp>(range.first + 2, inputs);
  const auto input = graph.kernel_as<GemmOp>(range.first + 3, inputs);
  const auto input_bias = graph.kernel_as<ColumnSumOp>(range.first + 4, inputs);
  if (!bias || !weight || !input || !input_bias) return std::nullopt;

  Epilogue ungated = input->epilogue;
  const Gate gate = std::exchange(ungated.gate, Gate::none);
  const bool only_gated =
      ungated.plain() && ungated.alpha == 1 && ungated.beta == 0 &&
      (gate == Gate::multiply || (gate == Gate::positive && ungated.saved == weight->a.data));
  const bool read_later = std::ranges::any_of(graph.nodes[range.first].outputs, [&](ValueId id) {
    return std::ranges::any_of(graph.readers(id), [&](int node) { return node >= end; });
  });
  if (!only_gated || read_later || !same(weight->b, loss->gradient) ||
      !same(input->a, loss->gradient) || input->c.cols != weight->a.rows ||
      !sums_alike(*bias, loss->gradient, weight->epilogue) ||
      !sums_alike(*input_bias, input->c, weight->epilogue)) {
    return std::nullopt;
  }
  return FusedLossOp{*loss, *input, *weight, *bias, *input_bias};
}

// A bias gradient and the weight gradient after it, as one product. If ones follow the layer's
// inputs, the bias is the weights of one more input.
std::optional<GemmOp> product_with_ones_at(const Graph& graph, NodeRange range,
                                           const StepInputs& inputs) {
  const auto bias = graph.kernel_as<ColumnSumOp>(range.first, inputs);
  if (!bias || range.first + 2 > range.end) return std::nullopt;
  const Node& node = graph.nodes[range.first + 1];
  auto product = graph.kernel_as<GemmOp>(range.first + 1, inputs);
  if (!product || !node.op->uses_ones_column() || !graph.values[node.inputs[0]].ones_column ||
      !sums_alike(*bias, product->b, product->epilogue) ||
      bias->sums != product->c.block(product->c.rows, 0, 1, product->c.cols).data) {
    return std::nullopt;
  }
  product->a.rows = ++product->c.rows;
  return product;
}

OptimizerOp part_of(OptimizerOp op, std::int64_t first, std::int64_t end) {
  const auto advance = [&]<class Void>(Void*& buffer, DType type) {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    if (buffer != nullptr) buffer = static_cast<Byte*>(buffer) + first * size_of(type);
  };
  for (void** buffer : {&op.weights, &op.first_moment, &op.second_moment}) {
    advance(*buffer, accumulator_type(op.precision));
  }
  advance(op.gradients, accumulator_type(op.precision));
  advance(op.cast_weights, storage_type(op.precision));
  op.count = end - first;
  return op;
}

// A product that gives a weight gradient, and where that lies in the update's buffers.
struct WeightGradient {
  GemmOp product;
  int nodes;
  std::int64_t start;
};

std::optional<WeightGradient> weight_gradient_at(const Graph& graph, NodeRange range,
                                                 const StepInputs& inputs,
                                                 const OptimizerOp& update) {
  const auto with_ones = product_with_ones_at(graph, range, inputs);
  const auto product = with_ones ? with_ones : graph.kernel_as<GemmOp>(range.first, inputs);
  if (!product || !product->epilogue.plain()) return std::nullopt;
  const std::int64_t bytes = reinterpret_cast<std::intptr_t>(product->c.data) -
                             reinterpret_cast<std::intptr_t>(update.gradients);
  const std::int64_t start = bytes / size_of(accumulator_type(update.precision));
  if (bytes < 0 || start >= update.count) return std::nullopt;
  return WeightGradient{*product, with_ones ? 2 : 1, start};
}

// Whether one of the nodes reads a parameter that `update` changes, or writes a gradient of one.
bool touches(const Graph& graph, NodeRange range, const OptimizerOp& update) {
  const auto flat = [&](const void* data, DType type) {
    return ConstMatrixView{data, type, 1, update.count, update.count};
  };
  const DType real = accumulator_type(update.precision);
  return std::any_of(
      graph.nodes.begin() + range.first, graph.nodes.begin() + range.end, [&](const Node& node) {
        return graph.any_in(node.inputs, flat(update.weights, real)) ||
               graph.any_in(node.inputs,
                            flat(update.cast_weights, storage_type(update.precision))) ||
               graph.any_in(node.outputs, flat(update.gradients, real));
      });
}

// What all these claims have.
class FusionClaim : public Claim {
 public:
  FusionClaim(Device& device, const FusedKernels& kernels, const Graph& graph, NodeRange range,
              const PlanSettings& settings)
      : device_(device), kernels_(kernels), graph_(graph), range_(range), settings_(settings) {}

  int nodes() const final { return range_.end - range_.first; }

 protected:
  // A fused kernel also shares code with the entry whose name it bears.
  std::unique_ptr<KernelPlan> unless_failed(std::unique_ptr<KernelPlan> plan,
                                            Precision precision) const {
    const bool failed = plan && std::ranges::any_of(settings_.failed, [&](const KernelFailure& f) {
                          return f.precision == precision &&
                                 (f.kernel == fused_kernels || f.kernel == plan->kernel() ||
                                  f.kernel == plan->fallback_kernel());
                        });
    return failed ? nullptr : std::move(plan);
  }

  static KernelPlans only(std::unique_ptr<KernelPlan> plan) {
    KernelPlans plans;
    if (plan) plans.push_back(std::move(plan));
    return plans;
  }

  Device& device_;
  const FusedKernels& kernels_;
  const Graph& graph_;
  NodeRange range_;
  PlanSettings settings_;
};

class FusedLossClaim final : public FusionClaim {
 public:
  using FusionClaim::FusionClaim;

  KernelPlans plan(const StepInputs& inputs) override {
    const auto op = fused_loss_at(graph_, range_, inputs);
    return only(op ? unless_failed(kernels_.loss(*op), op->weight_gradient.precision) : nullptr);
  }
};

class OnesColumnClaim final : public FusionClaim {
 public:
  using FusionClaim::FusionClaim;

  KernelPlans plan(const StepInputs& inputs) override {
    const auto op = product_with_ones_at(graph_, range_, inputs);
    return only(op ? plan_kernel(device_, *op, settings_.kernel) : nullptr);
  }
};

class PoolClaim final : public FusionClaim {
 public:
  using FusionClaim::FusionClaim;

  KernelPlans plan(const StepInputs& inputs) override {
    const auto run = pool_run_at(graph_, range_, inputs);
    return only(run ? kernels_.pool(run->op) : nullptr);
  }
};

// The backward pass from a weight gradient on, and the update that ends the graph. Where the kernel
// serves a weight gradient, it also updates all parameters from there on that are still waiting.
class FusedOptimizerClaim final : public FusionClaim {
 public:
  using FusionClaim::FusionClaim;

  KernelPlans plan(const StepInputs& inputs) override {
    const int last = range_.end - 1;
    const auto update = std::get<OptimizerOp>(graph_.kernels(last, inputs).front());
    std::int64_t waiting = update.count;  // the parameters below this
    KernelPlans plans;
    for (int node = range_.first; node < last;) {
      const auto gradient = weight_gradient_at(graph_, {node, last}, inputs, update);
      if (!gradient) {
        node = planner_.plan_next({node, last}, inputs, plans);
        continue;
      }
      node += gradient->nodes;
      const OptimizerOp part = part_of(update, gradient->start, std::max(waiting, gradient->start));
      // The input's gradient needs the old weights, so it goes first.
      if (node < last && touches(graph_, {node, node + 1}, part)) {
        planner_.plan_plain(node++, inputs, plans);
      }
      std::unique_ptr<KernelPlan> fused;
      if (part.count > 0 && !touches(graph_, {node, last}, part)) {
        fused = unless_failed(kernels_.optimizer({gradient->product, part}), update.precision);
      }
      if (fused) waiting = gradient->start;
      plans.push_back(fused ? std::move(fused)
                            : plan_kernel(device_, gradient->product, settings_.kernel));
    }
    if (waiting > 0) plans.push_back(plan_kernel(device_, part_of(update, 0, waiting)));
    return plans;
  }

 private:
  Planner planner_{device_, graph_, settings_};
};

}  // namespace

std::unique_ptr<Claim> claim_nodes(Device& device, const FusedKernels& kernels, const Graph& graph,
                                   NodeRange range, const PlanSettings& settings) {
  if (auto whole = claim_whole_step(graph, range, settings, kernels.whole_step)) return whole;

  const StepInputs inputs = settings.nominal_inputs();
  const int first = range.first;
  if (fused_loss_at(graph, range, inputs)) {
    return std::make_unique<FusedLossClaim>(device, kernels, graph,
                                            NodeRange{first, first + fused_loss_nodes}, settings);
  }
  if (const auto run = pool_run_at(graph, range, inputs); run && kernels.pool) {
    return std::make_unique<PoolClaim>(device, kernels, graph, NodeRange{first, first + run->nodes},
                                       settings);
  }
  const auto update = graph.kernel_as<OptimizerOp>(range.end - 1, inputs);
  if (update && weight_gradient_at(graph, range, inputs, *update)) {
    return std::make_unique<FusedOptimizerClaim>(device, kernels, graph, range, settings);
  }
  if (product_with_ones_at(graph, range, inputs)) {
    return std::make_unique<OnesColumnClaim>(device, kernels, graph, NodeRange{first, first + 2},
                                             settings);
  }
  return nullptr;
}

}  // namespace gemmate::gpu
