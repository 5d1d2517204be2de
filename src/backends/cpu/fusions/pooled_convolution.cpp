#include "backends/cpu/fusions/pooled_convolution.h"

#include <cstring>
#include <functional>

#include "backends/cpu/fusions/sparse_gradients.h"
#include "backends/cpu/layers/partial_sums.h"
#include "backends/cpu/layers/patch_gemm.h"
#include "backends/pooled_runs.h"
#include "graph/memory_plan.h"

namespace gemmate::cpu {
namespace {

using Index = std::int64_t;

constexpr int most_nodes = 4;
static_assert(most_nodes <= fusion_window);

Index samples_of(const ConvolutionOp& op) { return op.y.rows / op.window.output_pixels(); }

void add_forward(PhasedPlan& plan, const ConvolutionOp& op, const PoolOp& pool, int threads) {
  const MicroKernel& kernel = real_kernel(op.precision);
  const Index width = DirectLoops::panel_vectors * kernel.lanes;
  const Index panel_bytes = op.weights.rows * width * size_of(kernel.operand_type);
  const Index panels = ceil_div(op.weights.cols, width);
  // Packing them costs each thread less than waiting for a phase that shares the work.
  const ThreadSpace packed(plan, threads, panels * panel_bytes);
  const PaddedImage padded(plan, op, threads);
  plan.add(
      [=, &kernel, &loops = layer_loops(op.y.type).direct](const Team& team, std::byte* workspace) {
        std::byte* weights = packed.of(team.index, workspace);
        std::byte* image = padded.cleared(team, workspace);
        std::memset(weights + (panels - 1) * panel_bytes, 0, panel_bytes);
        kernel.pack_b(op.weights, weights, width);
        const Range samples = team.share(samples_of(op));
        for (Index sample = samples.first; sample < samples.end(); ++sample) {
          loops.forward(padded.load(image, sample, pool.y, pool.winners), weights, op.epilogue.bias,
                        pool.relu);
        }
      });
}

void add_backward(PhasedPlan& plan, const PooledBackward& op, int threads) {
  std::optional<SparseGradients> sparse;
  if (SparseGradients::serves(op.weights)) sparse.emplace(plan, op.weights, op.input, threads);
  const Precision precision = op.weights.precision;
  const Index filters = op.weights.y.cols;
  const ColumnSumOp bias = op.bias.value_or(ColumnSumOp{});
  const MatrixView bias_gradient = {bias.sums, accumulator_type(precision), 1, filters, filters};
  const PartialSums weight_sums(plan, {{}, {}, op.weights.weights, precision, op.weights.epilogue},
                                threads, sparse.has_value());
  const PartialSums bias_sums(plan, {{}, {}, bias_gradient, precision, {bias.alpha, bias.beta}},
                              threads);
  const PaddedImage padded(plan, op.weights, threads);
  plan.add(
      [=, &loops = layer_loops(op.weights.y.type).direct](const Team& team, std::byte* workspace) {
        std::byte* image = padded.cleared(team, workspace);
        for (int part = team.index; part < threads; part += team.size) {
          const MatrixView sums = weight_sums.of(part, workspace);
          const MatrixView totals = bias_sums.of(part, workspace);
          clear(sparse ? sums.transposed() : sums);
          clear(totals);
          const Range samples = split(samples_of(op.weights), 1, part, threads);
          for (Index index = samples.first; index < samples.end(); ++index) {
            const PooledSample sample = padded.load(image, index, op.pool.dy, op.pool.winners);
            if (sparse) {
              sparse->run(sample, index, static_cast<float*>(sums.data),
                          static_cast<float*>(totals.data), team, workspace);
            } else {
              loops.gradients(sample, sums.data, sums.row_stride, totals.data);
            }
          }
        }
      });
  plan.add([=](const Team& team, std::byte* workspace) {
    weight_sums.finish(team, workspace);
    if (op.bias) bias_sums.finish(team, workspace);
  });
}

/// Some nodes, and what adds the phases that do them.
struct Match {
  int nodes;
  ConvolutionOp convolution;
  std::function<void(PhasedPlan& plan, int threads)> add_phases;
};

bool dense(const ConstMatrixView& matrix) {
  return matrix.data == nullptr || matrix.row_stride == matrix.cols;
}

bool serves(const ConvolutionOp& op, Pooling pooling, const Window& pool) {
  // Each sample passes over its image and all the weights, which must stay in a cache.
  constexpr Index most_elements = 1 << 17;
  // A matrix unit is faster, unless the patches are too short to fill it.
  const bool has_matrix_unit = best_set(op.precision).kernel(op.precision).is_bound_by_memory;
  return op.epilogue.alpha != 0 && pooling == Pooling::max &&
         pool ==
             Window{{op.window.down.outputs(), 2, 2, 0}, {op.window.across.outputs(), 2, 2, 0}} &&
         dense(op.x) && !op.weights.empty() && op.weights.rows * op.weights.cols <= most_elements &&
         PaddedImage::size_for(op) <= 2 * most_elements &&
         (!has_matrix_unit || op.weights.rows < 64);
}

std::optional<Match> match_at(const Graph& graph, NodeRange range, const StepInputs& inputs) {
  if (const auto run = pooled_forward_at(graph, range, inputs)) {
    const PoolOp& pool = run->pool;
    if (!serves(run->convolution, pool.pooling, pool.window) || !dense(pool.y) ||
        !dense(pool.winners)) {
      return std::nullopt;
    }
    return Match{PooledForward::nodes, run->convolution, [run](PhasedPlan& plan, int threads) {
                   add_forward(plan, run->convolution, run->pool, threads);
                 }};
  }
  const auto run = pooled_backward_at(graph, range, inputs);
  if (!run || !serves(run->weights, run->pool.pooling, run->pool.window) || !dense(run->pool.dy) ||
      !dense(run->pool.winners) ||
      (run->input && (run->input->epilogue.alpha == 0 || !SparseGradients::serves(run->weights)))) {
    return std::nullopt;
  }
  return Match{run->nodes(), run->weights,
               [run](PhasedPlan& plan, int threads) { add_backward(plan, *run, threads); }};
}

class PooledClaim final : public Claim {
 public:
  PooledClaim(const Graph& graph, NodeRange range, Fusion fusion, int threads)
      : graph_(graph), range_(range), fusion_(fusion), threads_(threads) {}

  int nodes() const override { return range_.end - range_.first; }

  KernelPlans plan(const StepInputs& inputs) override {
    KernelPlans plans;
    const std::optional<Match> match = match_at(graph_, range_, inputs);
    // With fewer samples, half of the threads would have nothing to do.
    const Index least = fusion_ == Fusion::forced ? 1 : threads_ / 2 + 1;
    if (!match || samples_of(match->convolution) < least) return plans;
    std::unique_ptr<PhasedPlan> plan = plan_for(match->convolution);
    match->add_phases(*plan, threads_);
    plans.push_back(std::move(plan));
    return plans;
  }

 private:
  const Graph& graph_;
  NodeRange range_;
  Fusion fusion_;
  int threads_;
};

}  // namespace

std::unique_ptr<Claim> claim_pooled_convolution(const Graph& graph, NodeRange range,
                                                const PlanSettings& settings, int threads) {
  const std::optional<Match> match = match_at(graph, range, settings.nominal_inputs());
  if (!match) return nullptr;
  range.end = range.first + match->nodes;
  return std::make_unique<PooledClaim>(graph, range, settings.fusion, threads);
}

}  // namespace gemmate::cpu
