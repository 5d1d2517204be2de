#pragma once

#include <functional>

#include "device/device.h"

namespace gemmate {

/// Work for a Stopwatch that keeps the CPU's FMA units full for a few milliseconds.
struct PeakRun {
  std::function<void()> run;
  double flops = 0;
};

/// `run` is empty where FMA units are not the limit: on a GPU, and with a matrix unit.
PeakRun fma_peak_run(const Device& device, int threads, Precision precision);

}  // namespace gemmate
