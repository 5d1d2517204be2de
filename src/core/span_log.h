#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/span.h"

// Where the spans of this process go while a profile runs.
namespace gemmate {

/// The spans of one thread, or of one device's stream. Times are now_seconds().
struct Track {
  struct Entry {
    const char* name;
    double start;
    double seconds;
  };
  struct Total {
    double seconds = 0;  ///< without the spans inside
    std::int64_t count = 0;
  };
  /// A trace of this many opens in a second or two. Later spans count in the totals alone.
  static constexpr std::size_t most_entries = 100'000;

  std::string name;
  std::vector<Entry> entries;
  std::map<std::string_view, Total> totals;
};

/// The calling thread's track is "main". Throws InputError if spans are being logged already.
void start_span_log(RangeMarker marker);

/// Spans that are still open are left out.
std::vector<Track> stop_span_log();

/// For work that no thread does.
void log_span(const std::string& track, const Track::Entry& entry);

}  // namespace gemmate
