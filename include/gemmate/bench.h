#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "gemmate/devices.h"
#include "gemmate/types.h"

namespace gemmate {

struct GemmBenchOptions {
  std::string device = "auto";
  int threads = 0;  ///< 0: every core that the process may use
  std::vector<Precision> precisions = {Precision::f32};
  std::vector<std::array<std::int64_t, 3>> shapes;  ///< m, n and k; by default the device's set
  /// A letter for A and one for B: n if it is row-major, t if it is column-major.
  std::vector<std::string> layouts = {"nn"};
  /// By default "auto" and every kernel that needs under a second. The peers always run.
  std::vector<std::string> kernels;
  int samples = 15;       ///< slow kernels get fewer
  bool transfers = true;  ///< on a GPU, also time with copies from and to pinned host memory
  double seconds = 0.5;   ///< a kernel gets no more samples of a case once they add up to this
};

struct KernelTiming {
  std::string name;
  bool peer = false;    ///< someone else's library
  std::string skipped;  ///< why it did not run; the rest is then empty
  std::string plan;
  std::vector<double> samples_s;
  double median_s = 0;
  double gflops = 0;
  double ratio = 0;  ///< its speed over the fastest peer's; 0 without a peer
  /// Of |C - C in float64| / (|A||B|), over a grid of C's elements.
  double rms_error = 0;
  double max_error = 0;
  double with_transfers_s = 0;  ///< 0 if not timed
  double peak_share = 0;        ///< of the case's peak, 0 to 1; 0 without one
};

struct GemmBenchCase {
  std::string name;
  std::string precision;
  std::string layout;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::vector<KernelTiming> kernels;
  /// The CPU's FMA peak on these threads, timed in turns with the kernels. 0 on a GPU, and where a
  /// matrix unit does the work.
  double peak_gflops = 0;
};

/// Times C = A B on normal random operands that lie on the device, with a row-major C of their
/// type. Each kernel is checked first, and a wrong one is a RunError. The kernels take turns, and a
/// GPU's cache is flushed before each sample. `report` gets each case as it ends.
DeviceInfo bench_gemm(const GemmBenchOptions& options,
                      const std::function<void(const GemmBenchCase&)>& report);

/// Bytes read plus bytes written a second, in a copy that no cache holds.
double bench_memory(const std::string& device = "auto", int threads = 0);

}  // namespace gemmate
