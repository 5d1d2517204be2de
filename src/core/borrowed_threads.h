#pragma once

namespace gemmate::cpu {

/// Another library's thread pool. It calls `task(argument)` at least once, on up to `threads`
/// threads, and returns when all have ended.
struct ForeignPool {
  void (*run)(void* pool, int threads, void (*task)(void*), void* argument) = nullptr;
  void* pool = nullptr;
  /// Whether to use it for the next op; null means always.
  bool (*is_usable)() = nullptr;
};

/// While this lives, the calling thread's run_team uses that pool, if it has a `run`, and not our
/// workers. Two pools that spin between their calls take the cores from each other.
class BorrowedThreads {
 public:
  explicit BorrowedThreads(const ForeignPool& pool);
  BorrowedThreads(const BorrowedThreads&) = delete;
  BorrowedThreads& operator=(const BorrowedThreads&) = delete;
  ~BorrowedThreads();

 private:
  ForeignPool before_;
};

}  // namespace gemmate::cpu
