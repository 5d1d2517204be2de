#include "device/device_track.h"

#include <algorithm>

#include "core/clock.h"
#include "core/span_log.h"

namespace gemmate {

void DeviceTrack::log(const char* name, Event& begin, Event& end) {
  if (device_.info().is_cpu()) return;
  if (anchor_ == nullptr) {
    idle_stream_ = device_.create_stream();
    anchor_ = device_.create_event();
  }
  // The two clocks drift, and a time between events is a float.
  if (now_seconds() > anchor_time_ + 1) {
    idle_stream_->mark(*anchor_);
    anchor_->wait();
    anchor_time_ = now_seconds();
  }
  const double start = std::max(anchor_time_ + begin.seconds_since(*anchor_), last_end_);
  const double seconds = end.seconds_since(begin);
  last_end_ = start + seconds;
  log_span(device_.info().label(), {name, start, seconds});
}

}  // namespace gemmate
