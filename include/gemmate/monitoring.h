#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "gemmate/job.h"

// Watching a job while it works. The job must outlive these.
namespace gemmate {

/// Samples each host's CPU and each GPU of a job, on a thread of its own.
class UtilizationLog {
 public:
  /// Collective. In a long run, neighbouring samples are averaged and the interval grows.
  UtilizationLog(Job& job, const Placement& placement, double interval_s = 0.1);
  ~UtilizationLog();

  /// The time that a sample taken now would have.
  double seconds() const;

  /// What this rank has sampled so far, for when a run fails. Any thread may call it.
  std::string own_csv() const;

  /// Collective. On rank 0, the whole job's samples as CSV.
  std::string finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct Phase {
  int rank = 0;
  std::string track;  ///< "main", "thread N" or a GPU's label
  std::string name;
  double seconds = 0;  ///< without the phases inside it
  std::int64_t count = 0;
};

struct HostClock {
  std::string host;
  double offset_s = 0;       ///< its clock less rank 0's, at the start
  double uncertainty_s = 0;  ///< half of the quickest round trip
};

struct ProfileResult {
  double seconds = 0;
  std::vector<Phase> phases;  ///< by rank and track, the longest first
  std::vector<HostClock> clocks;
  bool trace_is_cut = false;  ///< the trace lacks the later spans; the phases have them all
};

/// Times the phases of all that this process does with gemmate, and marks them as NVTX or ROCTx
/// ranges. A process has one at a time.
class Profiler {
 public:
  /// Collective.
  Profiler(Job& job, const Placement& placement);
  ~Profiler();

  /// Collective. Rank 0 writes all ranks' spans to `trace_path`, in the Trace Event Format.
  ProfileResult finish(const std::string& trace_path);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gemmate
