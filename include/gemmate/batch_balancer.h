#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace gemmate {

/// Splits a global batch among the ranks of someone else's training loop, from the times that they
/// report. It sends nothing: ranks that feed it the same numbers get the same splits.
class BatchBalancer {
 public:
  /// Starts from one weight a rank. No rank gets under `least_rows`, since frameworks such as
  /// PyTorch's DDP need every rank in every step. Throws InputError if the batch is too small.
  BatchBalancer(std::int64_t batch, std::span<const double> weights, std::int64_t least_rows);
  BatchBalancer(BatchBalancer&&) noexcept;
  BatchBalancer& operator=(BatchBalancer&&) noexcept;
  ~BatchBalancer();

  /// One step: each rank's work, in any unit, and its time without waits. Says whether rows moved.
  bool observe(std::span<const double> work, std::span<const double> seconds);

  /// Each rank's rows of a full batch.
  const std::vector<std::int64_t>& rows() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Splits `total` rows as `weights` say, but gives each rank `least_rows` or more.
std::vector<std::int64_t> split_rows(std::int64_t total, std::span<const double> weights,
                                     std::int64_t least_rows);

}  // namespace gemmate
