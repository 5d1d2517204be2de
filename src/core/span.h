#pragma once

#include <atomic>

namespace gemmate {

/// Named ranges for a vendor's profiler, such as NVTX's. Both are null, or neither.
struct RangeMarker {
  void (*push)(const char* name) = nullptr;
  void (*pop)() = nullptr;
};

/// Names its own life as a phase of the profile. Without a profile it costs a load and a branch.
class Span {
 public:
  /// `name` is a literal that JSON can hold as it is.
  explicit Span(const char* name) : open_(wanted.load(std::memory_order_relaxed)) {
    if (open_) open(name);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (open_) close();
  }

  /// Set by span_log.h.
  static std::atomic<bool> wanted;

 private:
  static void open(const char* name);
  static void close();

  bool open_;
};

}  // namespace gemmate
