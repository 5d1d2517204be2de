#pragma once

#include <memory>

#include "core/span.h"
#include "device/device.h"

namespace gemmate {

/// Puts what a GPU did on the profile's clock. A CPU's work is its thread's, which has spans.
class DeviceTrack {
 public:
  explicit DeviceTrack(Device& device) : device_(device) {}

  /// Both events have been reached, on one stream, after those of the last call.
  void add(const char* name, Event& begin, Event& end) {
    if (Span::wanted.load(std::memory_order_relaxed)) log(name, begin, end);
  }

  /// What a thread's span around enqueueing `work` is called.
  const char* enqueueing(const char* work) const {
    return device_.info().is_cpu() ? work : "launch";
  }

 private:
  void log(const char* name, Event& begin, Event& end);

  Device& device_;
  std::unique_ptr<Stream> idle_stream_;
  std::unique_ptr<Event> anchor_;
  double anchor_time_ = 0;
  double last_end_ = 0;
};

}  // namespace gemmate
