#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "gemmate/job.h"

namespace gemmate {

/// A loop of square float32 products: 1024 with pauses of 10 ms, 4096 with 2 ms, 8192 with none.
enum class Contention : std::uint8_t { none, low, medium, high };

std::string_view name_of(Contention level);
Contention parse_contention(std::string_view name);

struct StressorReport {
  std::string host;
  std::string device;
  std::vector<int> ranks;  ///< that share the device
  Contention level = Contention::none;
  std::int64_t size = 0;  ///< of its square products
  std::string kernel;
  int threads = 0;
  int pid = 0;
  double seconds = 0;  ///< this and the next are known once it has stopped
  double gflops = 0;   ///< pauses included
};

/// Other processes that compete with a job for its devices, one for each device. They end with this
/// object, or with this process, however it ends.
///
/// A GPU that several ranks share gets the highest of their levels. While a CPU rank is under load,
/// it and the ranks that share its cores are each held to as many cores as they have threads.
class Stressors {
 public:
  /// Collective; returns when all are at work. `levels` has one value, or one a rank. The job must
  /// outlive this. Errors reach every rank.
  Stressors(Job& job, const Placement& placement, const std::vector<Contention>& levels);
  ~Stressors();

  /// Those of the whole job.
  const std::vector<StressorReport>& reports() const;

  /// Collective. Throws RunError if one ended early, since the load was then not what was asked.
  std::vector<StressorReport> stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gemmate
