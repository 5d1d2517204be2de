#pragma once

#include <functional>
#include <optional>

namespace gemmate {

/// The state of a whole device, by all processes. Each is absent if the device cannot tell.
struct SensorReading {
  std::optional<double> utilization;  ///< the share of recent time that it was busy
  std::optional<double> memory_used_bytes;
  std::optional<double> power_watts;
  std::optional<double> clock_mhz;
  std::optional<double> memory_clock_mhz;
};

using Sensors = std::function<SensorReading()>;

}  // namespace gemmate
