#pragma once

#include <omp.h>

#include <atomic>
#include <cstdint>
#include <functional>

namespace gemmate::cpu {

struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;

  std::int64_t end() const { return first + count; }
};

/// One of `parts` nearly equal runs of [0, total), each of which starts at a multiple of `grain`.
Range split(std::int64_t total, std::int64_t grain, int part, int parts);

/// libgomp's barrier makes a system call each time, which a training step's short ops would feel.
class alignas(64) Barrier {
 public:
  void arrive_and_wait(int threads);

 private:
  std::atomic<int> arrived_ = 0;
  std::atomic<int> generation_ = 0;
};

/// One thread's view of the threads that share an op.
struct Team {
  int index = 0;
  int size = 1;
  Barrier* barrier = nullptr;

  void synchronize() const {
    if (size > 1) barrier->arrive_and_wait(size);
  }
  Range share(std::int64_t total, std::int64_t grain = 1) const {
    return split(total, grain, index, size);
  }
};

/// Calls `body` on this thread inside one parallel region, whose other threads serve its calls of
/// run_team and run_parts. Between those they spin briefly, then yield, then sleep, where OpenMP's
/// own would spin for milliseconds on cores that others need. Any other region in `body` is nested,
/// and so gets one thread.
void keep_team(int threads, const std::function<void()>& body);

/// The threads that keep_team holds for this one, itself included; 0 if there are none.
int kept_threads();

/// Calls `work(part)` for each part. Each kept thread takes the part with its own number, so data
/// stays in its cache; but the caller takes over those whose threads have not yet turned up.
void run_parts(int parts, const std::function<void(int part)>& work);

/// Calls `work(team)` on each thread. Inside another parallel region, the team may be smaller.
template <class Work>
void run_team(int threads, const Work& work) {
  if (threads == 1) return work(Team{});
  Barrier barrier;
  if (const int kept = kept_threads(); kept > 0) {
    const int size = kept < threads ? kept : threads;
    const auto as_member = [&](int index) { work(Team{index, size, &barrier}); };
    return run_parts(size, std::cref(as_member));
  }
#pragma omp parallel num_threads(threads)
  work(Team{omp_get_thread_num(), omp_get_num_threads(), &barrier});
}

}  // namespace gemmate::cpu
