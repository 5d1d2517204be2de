#pragma once

#include <array>
#include <vector>

#include "device/sensors.h"

namespace gemmate {

/// One device's readings over time, in bounded memory.
class SampleSeries {
 public:
  struct Sample {
    double seconds;
    SensorReading reading;
  };
  static constexpr std::size_t most_samples = 10'000;
  static constexpr std::array columns = {
      &SensorReading::utilization, &SensorReading::memory_used_bytes, &SensorReading::power_watts,
      &SensorReading::clock_mhz, &SensorReading::memory_clock_mhz};

  const std::vector<Sample>& samples() const { return samples_; }

  /// When full, it averages neighbours and returns true: samples should then come half as often.
  bool add(const Sample& sample) {
    samples_.push_back(sample);
    if (samples_.size() < most_samples) return false;
    for (std::size_t i = 0; i < most_samples / 2; ++i) {
      const SensorReading earlier = samples_[2 * i].reading;
      samples_[i] = samples_[2 * i + 1];
      for (const auto column : columns) {
        std::optional<double>& value = samples_[i].reading.*column;
        if (const auto& other = earlier.*column) value = (*other + value.value_or(*other)) / 2;
      }
    }
    samples_.resize(most_samples / 2);
    return true;
  }

 private:
  std::vector<Sample> samples_;
};

}  // namespace gemmate
