#include "core/span_log.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>

#include "core/clock.h"
#include "core/text.h"
#include "gemmate/error.h"

namespace gemmate {
namespace {

struct SharedTrack {
  std::mutex mutex;  // contended only when the log stops
  Track track;

  void add(const Track::Entry& entry, double nested_s) {
    const std::lock_guard lock(mutex);
    Track::Total& total = track.totals[entry.name];
    total.seconds += entry.seconds - nested_s;
    ++total.count;
    if (track.entries.size() < Track::most_entries) track.entries.push_back(entry);
  }
};

struct Log {
  std::mutex mutex;
  std::atomic<int> number = 0;  // of the profile, so that threads notice a new one
  RangeMarker marker;
  std::map<std::string, std::shared_ptr<SharedTrack>> tracks;

  std::shared_ptr<SharedTrack> track(const std::string& name) {
    std::shared_ptr<SharedTrack>& found = tracks[name];
    if (found == nullptr) found = std::make_shared<SharedTrack>();
    return found;
  }

  /// A thread that has ended leaves its track to the next.
  std::string free_track_name() {
    for (int index = 1;; ++index) {
      std::string name = concat("thread ", index);
      if (!tracks.contains(name) || tracks[name].use_count() == 1) return name;
    }
  }
} span_log;

struct OpenSpan {
  const char* name;
  int log_number;
  void (*pop)();
  double start;
  double nested_s = 0;
};

struct ThreadState {
  int log_number = 0;
  RangeMarker marker;
  std::shared_ptr<SharedTrack> track;
  std::vector<OpenSpan> open;

  /// With the log's mutex held.
  void join(const std::string& name) {
    log_number = span_log.number;
    marker = span_log.marker;
    track = span_log.track(name);
  }
};
thread_local ThreadState this_thread;

}  // namespace

std::atomic<bool> Span::wanted = false;

void Span::open(const char* name) {
  ThreadState& thread = this_thread;
  if (thread.log_number != span_log.number) {
    const std::lock_guard lock(span_log.mutex);
    thread.join(span_log.free_track_name());
  }
  if (thread.marker.push != nullptr) thread.marker.push(name);
  thread.open.push_back({name, thread.log_number, thread.marker.pop, now_seconds()});
}

void Span::close() {
  ThreadState& thread = this_thread;
  const OpenSpan span = thread.open.back();
  const double seconds = now_seconds() - span.start;
  thread.open.pop_back();
  if (span.pop != nullptr) span.pop();
  if (span.log_number != thread.log_number) return;
  if (!thread.open.empty()) thread.open.back().nested_s += seconds;
  thread.track->add({span.name, span.start, seconds}, span.nested_s);
}

void start_span_log(RangeMarker marker) {
  const std::lock_guard lock(span_log.mutex);
  if (Span::wanted) throw InputError("this process is being profiled already");
  span_log.tracks.clear();
  span_log.marker = marker;
  ++span_log.number;
  this_thread.join("main");
  Span::wanted = true;
}

std::vector<Track> stop_span_log() {
  const std::lock_guard lock(span_log.mutex);
  Span::wanted = false;
  std::vector<Track> tracks;
  for (const auto& [name, shared] : std::exchange(span_log.tracks, {})) {
    const std::lock_guard track_lock(shared->mutex);
    tracks.emplace_back(std::exchange(shared->track, {})).name = name;
  }
  std::ranges::stable_partition(tracks, [](const Track& track) { return track.name == "main"; });
  return tracks;
}

void log_span(const std::string& track, const Track::Entry& entry) {
  const std::lock_guard lock(span_log.mutex);
  if (Span::wanted) span_log.track(track)->add(entry, 0);
}

}  // namespace gemmate
