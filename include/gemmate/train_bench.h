#pragma once

#include <cstdint>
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

struct EpochRecord {
  double seconds = 0;  ///< of training so far, without the tests
  double accuracy = 0;
};

struct Learning {
  std::vector<EpochRecord> epochs;
  std::int64_t device_bytes = 0;  ///< on rank 0: the most by which its GPU's free memory fell
};

/// Trains for config.epochs, one call of train() for each, and so tests after each.
Learning learn_by_epochs(Job& job, const Workload& workload, TrainConfig config,
                         const std::function<void(const EpochRecord&)>& report = {});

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
