#include "train/stepper.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "balance/shares.h"
#include "core/clock.h"
#include "core/numbers.h"
#include "train/sync/shared_update.h"

namespace gemmate {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();

// One launch and one copy for many steps matter only when steps are short.
std::int64_t steps_in_a_batch(const NetworkSpec& spec, std::int64_t step_rows,
                              const MemoryBudget& budget, std::int64_t claimed_steps) {
  constexpr std::int64_t most_values = 4 << 20;
  if (step_rows > budget.capacity) return 1;
  const std::int64_t features = claimed_steps > 0 && budget.resident ? 1 : spec.features();
  const std::int64_t targets = spec.loss == Loss::cross_entropy ? 0 : spec.outputs();
  return std::clamp<std::int64_t>(most_values / (step_rows * (features + targets)), 1,
                                  claimed_steps > 0 ? claimed_steps : Loader::most_batches);
}

// An epoch ends in a few single steps, each of which takes a slot. With short steps on host data,
// the GPU would run dry meanwhile, before the next epoch's first step batch has been collected.
int slots_for(std::int64_t batch_steps, bool resident) {
  return !resident && batch_steps > 1 ? 8 : Loader::least_slots;
}

// The loader's threads spin between step batches. On every core, they would at times stall behind
// the driver's threads or each other, for a whole time slice.
int loader_threads(int threads) { return threads - threads / 4; }

// Adam divides by the gradient's noise, which is greater in a rank's few rows, so an average of
// local steps falls short of an exact step by about this factor. The bound keeps a rank stable.
double local_adam_factor(const std::vector<std::int64_t>& split) {
  const double squares = std::inner_product(split.begin(), split.end(), split.begin(), 0.0);
  return std::min(std::reduce(split.begin(), split.end(), 0.0) / std::sqrt(squares), 2.0);
}

}  // namespace

Stepper::Stepper(const SyncContext& sync, ExecutionContext& context, Replica& replica,
                 const TrainConfig& config, const Samples& samples, const Scaling& scaling,
                 const MemoryBudget& budget)
    : sync_(sync),
      context_(context),
      replica_(replica),
      schedule_(config, samples.size()),
      is_local_adam_(sync.when.is_local() && config.optimizer == Optimizer::adamw),
      order_(samples.size(), random_key(config, RandomUse::shuffling), config.shuffle,
             samples.weights),
      granule_(replica.network().spec().granule()),
      most_rows_(budget.capacity < schedule_.full_rows() ? budget.capacity / granule_ * granule_
                                                         : schedule_.full_rows()),
      step_(context, replica, samples, config.shift > 0 || config.flip,
            plan_settings(context.device, context.kernel, most_rows_,
                          most_rows_ < schedule_.full_rows())),
      batch_steps_(steps_in_a_batch(replica.network().spec(), schedule_.full_rows(), budget,
                                    step_.steps_at_once())),
      loader_(context.device, samples, scaling,
              {config.precision,
               batch_steps_ * most_rows_,
               budget.resident,
               loader_threads(sync.place.threads),
               batch_steps_,
               {config.shift, config.flip},
               slots_for(batch_steps_, budget.resident)}),
      metrics_(context.device, track_, loader_.slots(), batch_steps_) {}

Work Stepper::run(const std::vector<std::int64_t>& split, std::int64_t first_step,
                  std::int64_t steps, double most_s) {
  const double start = now_seconds();
  const std::int64_t ahead = metrics_.steps_ahead();
  set_group(ranks_with_rows(split), 0);
  policy_->set_split(split);
  step_factor_ = is_local_adam_ ? local_adam_factor(split) : 1;
  const bool alone = group_.size() == 1;
  if (steps > ahead) {
    start_batches(plan_batches(split, first_step + ahead, steps - ahead),
                  alone ? start + most_s : never);
  }
  Work work = metrics_.take(steps <= ahead || !alone);
  work.seconds = now_seconds() - start;
  return work;
}

void Stepper::average(Work& work) {
  const double start = now_seconds();
  work.average_s = policy_->average();
  work.seconds += now_seconds() - start;
}

double Stepper::probe(std::int64_t rows, Role role) {
  set_group({sync_.comm.rank()}, role == Role::member && !sync_.when.is_local() ? rows : 0);
  std::vector<StepBatch> batches;
  add_microbatches({.rows = rows, .step_rows = schedule_.full_rows(), .probes = true}, batches);
  start_batches(batches, never);
  return metrics_.take(true).compute_s;
}

void Stepper::set_group(const std::vector<int>& group, std::int64_t probed_rows) {
  if (group == group_ && probed_rows == probed_rows_) return;
  group_ = group;
  probed_rows_ = probed_rows;
  step_.forget_programs();
  policy_.reset();  // before the next one allocates
  policy_ = probed_rows > 0
                ? std::make_unique<ProbedUpdate>(step_, *context_.stream, probed_update())
                : make_sync_policy(sync_, context_, replica_, step_, group);
}

// Ranks that all share a window also share out the update, in proportion to their rows.
OptimizerOp Stepper::probed_update() const {
  std::vector<int> all(sync_.comm.size());
  std::iota(all.begin(), all.end(), 0);
  OptimizerOp update = replica_.whole_update(nullptr);
  if (SharedUpdate::serves(sync_, all)) {
    update.count = round_up(ceil_div(update.count * probed_rows_, schedule_.full_rows()),
                            SharedUpdate::granule);
  }
  return update;
}

std::int64_t Stepper::steps_together(std::int64_t step, std::int64_t end) {
  if (policy_->meets_ranks()) return 1;
  const std::int64_t most = std::min(batch_steps_, end - step);
  std::int64_t steps = 1;
  while (steps < most && schedule_.rows(step + steps) == schedule_.rows(step)) ++steps;
  // Recorded batches are of one length, or single, so that few recordings are needed.
  return steps == batch_steps_ || step_.steps_at_once() > 0 ? steps : 1;
}

void Stepper::add_microbatches(StepBatch share, std::vector<StepBatch>& batches) const {
  while (share.rows > most_rows_) {
    StepBatch& part = batches.emplace_back(share);
    part.rows = most_rows_;
    part.last = false;
    share.first = false;
    share.first_row += most_rows_;
    share.rows -= most_rows_;
  }
  batches.push_back(share);
}

std::vector<Stepper::StepBatch> Stepper::plan_batches(const std::vector<std::int64_t>& split,
                                                      std::int64_t first_step, std::int64_t steps) {
  const int me = sync_.comm.rank();
  const std::int64_t end = first_step + steps;
  const std::vector<std::int64_t> ragged_split =
      apportion(schedule_.rows(schedule_.steps_per_epoch() - 1),
                std::vector<double>(split.begin(), split.end()), granule_);
  std::vector<StepBatch> batches;
  for (std::int64_t step = first_step; step < end; step += batches.back().steps) {
    const auto& rows = schedule_.rows(step) == schedule_.full_rows() ? split : ragged_split;
    add_microbatches({.step = step,
                      .steps = steps_together(step, end),
                      .first_row = std::reduce(rows.begin(), rows.begin() + me),
                      .rows = rows[me],
                      .step_rows = sync_.when.is_local() ? rows[me] : schedule_.rows(step)},
                     batches);
    if (batches.back().rows > 0 && batches.back().first_row % granule_ != 0) {
      throw std::logic_error("a split cuts a batch norm's group");
    }
  }
  return batches;
}

Delivery Stepper::load(const StepBatch& batch) {
  batch_rows_.clear();
  batch_scalars_.clear();
  for (std::int64_t step = batch.step; step < batch.step + batch.steps; ++step) {
    const auto rows = order_.of_epoch(schedule_.epoch(step))
                          .subspan(schedule_.position(step) + batch.first_row, batch.rows);
    batch_rows_.insert(batch_rows_.end(), rows.begin(), rows.end());
    // A probe's rate is 0. Learning one batch over and over would turn units off, and a CPU, which
    // skips zeros, would seem faster than it is.
    StepScalars scalars = batch.probes ? StepScalars{} : schedule_.scalars(step);
    scalars.step_size *= step_factor_;
    batch_scalars_.emplace_back(scalars).first_row = batch.first_row;
  }
  return loader_.load(batch_rows_, batch_scalars_);
}

void Stepper::start_batches(const std::vector<StepBatch>& batches, double deadline) {
  Stream& stream = *context_.stream;
  std::optional<Delivery> next = load(batches.front());
  for (std::size_t i = 0; next; ++i) {
    const StepBatch& batch = batches[i];
    const Delivery delivery = *next;
    const Span span(track_.enqueueing("compute"));
    StepMetrics::Entry& entry = metrics_.open(delivery.slot);
    // A local step with no rows has no gradient, and must not follow the moments either.
    SyncPolicy& policy = batch.last && batch.step_rows > 0 ? *policy_ : accumulation_;
    entry.microbatches = batch.steps;
    entry.rows = batch.steps * batch.rows;
    entry.ends_steps = batch.last;
    entry.updated_apart = policy.meets_ranks();

    StepInputs inputs = delivery.inputs(batch.rows, metrics_.totals(delivery.slot));
    inputs.steps = batch.steps;
    inputs.step_rows = std::max<std::int64_t>(batch.step_rows, 1);
    inputs.accumulate = !batch.first;
    policy.prepare(inputs);
    loader_.acquire(delivery, stream);
    stream.mark(*entry.marks[0]);
    policy.start();
    stream.mark(*entry.marks[1]);

    // While a GPU computes, the host prepares what comes next.
    const bool more = i + 1 < batches.size() && (!batch.last || now_seconds() < deadline);
    next = more ? std::optional(load(batches[i + 1])) : std::nullopt;

    if (policy.meets_ranks()) {
      const Span updating(track_.enqueueing("update"));
      policy.finish(*entry.marks[2], *entry.marks[3]);
    }
    metrics_.close(entry);
    loader_.release(delivery, stream);
  }
}

}  // namespace gemmate
