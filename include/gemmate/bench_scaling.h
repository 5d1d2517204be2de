#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "gemmate/devices.h"
#include "gemmate/job.h"
#include "gemmate/types.h"

namespace gemmate {

/// The cores that this process may use, within its affinity mask, its quota and OMP_NUM_THREADS.
int usable_cores();

struct ScalingOptions {
  std::array<std::int64_t, 3> shape = {2048, 2048, 2048};  ///< m, n and k
  Precision precision = Precision::f32;
  int most_threads = 0;  ///< 0: every core that rank 0 may use
  int samples = 5;
};

struct ScalingCase {
  std::string name;
  std::string kind;  ///< "threads" of rank 0, or "processes" of one thread each
  std::string workload;
  int workers = 0;
  std::vector<double> samples_s;
  double median_s = 0;
  double gflops = 0;
  double speedup = 0;     ///< over one worker of this kind
  double efficiency = 0;  ///< speed-up over workers
};

struct AmdahlFit {
  std::string kind;
  std::string workload;
  double serial_fraction = 0;
};

struct ScalingResult {
  DeviceInfo device;  ///< this rank's CPU
  std::vector<ScalingCase> cases;
  std::vector<AmdahlFit> fits;  ///< for each kind that had more than one worker
};

/// Collective, with the same times on every rank. Times one product on CPUs, its operands on rank
/// 0, with 1, 2, 4... threads and with 1, 2, 4... of the job's ranks. Each is checked first, and
/// they take turns. `on_round` is called on every rank, with the rounds of samples done.
ScalingResult bench_scaling(Job& job, const ScalingOptions& options,
                            const std::function<void(int)>& on_round = {});

/// The f in [0, 1] for which f + (1 - f) / workers is nearest to 1 / speed-up, by least squares.
double fit_serial_fraction(const std::vector<ScalingCase>& cases);

}  // namespace gemmate
