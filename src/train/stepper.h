#pragma once

#include <memory>
#include <vector>

#include "data/sample_order.h"
#include "device/device_track.h"
#include "train/memory_budget.h"
#include "train/settings.h"
#include "train/step_metrics.h"
#include "train/step_schedule.h"
#include "train/sync/local_policies.h"

namespace gemmate {

/// Feeds training steps to this rank's device, and times them. TrainingStep knows how a step is
/// computed, and a SyncPolicy how it ends. The host stays ahead of the device where it can.
class Stepper {
 public:
  Stepper(const SyncContext& sync, ExecutionContext& context, Replica& replica,
          const TrainConfig& config, const Samples& samples, const Scaling& scaling,
          const MemoryBudget& budget);

  /// Collective over the ranks that have rows in `split`, which divides a full step. A rank that
  /// works alone may stop early, after `most_s`, and leaves its last steps running. They count
  /// among the `steps` of the next call, which waits for them if it has no others to start.
  Work run(const std::vector<std::int64_t>& split, std::int64_t first_step, std::int64_t steps,
           double most_s);
  /// Collective over the same ranks, after local steps. It adds its time to `work`.
  void average(Work& work);

  /// A rank that works alone fuses its update, which one in a group cannot.
  enum class Role : std::uint8_t { member, lone };
  /// The seconds that this rank computes in a step of `rows` rows. Spoils the replica.
  double probe(std::int64_t rows, Role role = Role::member);

 private:
  /// What is loaded and launched together: one microbatch, or several whole steps of one size.
  struct StepBatch {
    std::int64_t step = 0;
    std::int64_t steps = 1;
    std::int64_t first_row = 0;  // in the step
    std::int64_t rows = 0;       // in each step
    std::int64_t step_rows = 0;  // that a step's gradient is the mean of
    bool first = true;           // of this rank's microbatches in the step
    bool last = true;
    bool probes = false;
  };

  void set_group(const std::vector<int>& group, std::int64_t probed_rows);
  OptimizerOp probed_update() const;
  std::int64_t steps_together(std::int64_t step, std::int64_t end);
  void add_microbatches(StepBatch share, std::vector<StepBatch>& batches) const;
  std::vector<StepBatch> plan_batches(const std::vector<std::int64_t>& split,
                                      std::int64_t first_step, std::int64_t steps);
  Delivery load(const StepBatch& batch);
  void start_batches(const std::vector<StepBatch>& batches, double deadline);

  const SyncContext& sync_;
  ExecutionContext& context_;
  Replica& replica_;
  StepSchedule schedule_;
  bool is_local_adam_;
  double step_factor_ = 1;
  SampleOrder order_;
  std::int64_t granule_;    // see NetworkSpec
  std::int64_t most_rows_;  // in a microbatch
  TrainingStep step_;
  std::int64_t batch_steps_;
  Loader loader_;
  DeviceTrack track_{context_.device};
  StepMetrics metrics_;
  std::vector<int> group_;
  std::int64_t probed_rows_ = 0;  // while it acts as a member of a group, without one
  std::unique_ptr<SyncPolicy> policy_;
  NoUpdate accumulation_{step_};
  std::vector<std::int64_t> batch_rows_;
  std::vector<StepScalars> batch_scalars_;
};

}  // namespace gemmate
