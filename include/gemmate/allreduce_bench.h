#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "gemmate/collectives.h"

namespace gemmate {

struct AllReduceTrial {
  std::int64_t count = 0;
  Element element = Element::f32;
  Reduction reduction = Reduction::sum;
  bool in_place = false;
  int warm_ups = 1;
  int iterations = 20;
  int checks = 1;  ///< further calls, each on new values, whose results are compared
};

struct CollectiveTiming {
  std::string name;
  std::string skipped;            ///< why it did not run; the rest is then empty
  std::string routes_taken;       ///< joined by "+"
  std::vector<double> samples_s;  ///< of calls made back to back; each is a mean over the ranks
  double mean_s = 0;
  double median_s = 0;
  double p99_s = 0;
  std::int64_t wrong = 0;  ///< elements, over all ranks and checks
};

struct AllReduceTimings {
  std::vector<CollectiveTiming> routes;
  /// MPI_Allreduce if all ranks are on CPUs. Else a copy of the message to pinned host memory and
  /// back, which the first GPU rank makes alone.
  CollectiveTiming peer;
};

/// Times all-reduce between the ranks' devices. Making one and all calls are collective, and give
/// the same on every rank.
class AllReduceBench {
 public:
  /// For messages of up to `most_bytes`. The job must outlive this.
  AllReduceBench(Job& job, const Placement& placement, std::int64_t most_bytes);
  ~AllReduceBench();

  std::vector<RankReport> ranks();

  /// Why the route cannot be used; empty if it can.
  std::string obstacle(Route route);

  /// The routes and the peer take turns, ten calls at a time.
  AllReduceTimings measure(const AllReduceTrial& trial, const std::vector<Route>& routes);

  void close();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gemmate
