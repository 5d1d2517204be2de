#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "gemmate/train.h"

// Benchmarks of training and of its parts. All but time_loader are collective.
namespace gemmate {

/// What every timing of one network starts from, and what a peer needs to do the same work.
struct Workload {
  Dataset data;      ///< on every rank, cut to whole batches so that all steps are alike
  TrainState start;  ///< the weights from the seed, and the inputs' scaling
};

/// Each rank's host, device and threads.
std::vector<RankReport> describe_ranks(Job& job, const Placement& placement);

/// A rank that passes an empty data set gets rank 0's.
Workload prepare_workload(Job& job, const Dataset& data, const TrainConfig& config);

/// The losses of the first steps, on batches in the samples' own order.
std::vector<double> first_losses(Job& job, const Workload& workload, TrainConfig config,
                                 std::int64_t steps);

struct StepTimes {
  std::vector<double> samples_s;  ///< on rank 0: seconds a step, each the mean of a run of steps
  std::int64_t warm_up_steps = 0;
  double first_loss = 0;
  std::vector<RankReport> ranks;
};

/// Times train() itself, shuffling and loading included, for about `seconds` after a warm-up.
StepTimes time_steps(Job& job, const Workload& workload, TrainConfig config, double seconds);

/// Trains for config.epochs, with one call of train() and so one test for each. `report` gets the
/// seconds of training so far, without the tests, and the accuracy. On rank 0, returns the most
/// bytes by which its GPU's free memory fell.
std::int64_t learn_by_epochs(Job& job, const Workload& workload, TrainConfig config,
                             const std::function<void(double seconds, double accuracy)>& report);

/// Seconds a batch for shuffled, shifted and standardised batches to be ready on the device, over
/// one epoch for each sample. Uses the first device and thread count of the placement. The first
/// batches are checked against float64, and wrong ones are a RunError.
std::vector<double> time_loader(const Workload& workload, const TrainConfig& config,
                                double seconds);

struct SyncTimes {
  std::int64_t bytes = 0;
  std::string route;
  std::vector<double> samples_s;  ///< for each call, by the slowest rank's clock
};

/// Checks and then times the sum of a gradient of the network's size over the ranks.
SyncTimes time_sync(Job& job, const Workload& workload, const TrainConfig& config, double seconds);

}  // namespace gemmate
