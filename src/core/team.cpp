#include "core/team.h"

#include <linux/futex.h>
#include <omp.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <csignal>
#include <memory>
#include <span>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "core/borrowed_threads.h"
#include "core/clock.h"
#include "core/host.h"
#include "core/numbers.h"
#include "core/process.h"

namespace gemmate::cpu {
namespace {

// A waiting thread spins, then offers its core to other threads, then sleeps. Waking it takes tens
// of microseconds, which products a few milliseconds apart would feel.
constexpr double spin_s = 50e-6;
constexpr double yield_s = 10e-3;
// A yield that lasts this long gave a time slice to a busy thread. On such a core it is better to
// sleep, for the scheduler lets a thread that wakes run sooner than one that has yielded.
constexpr double slow_yield_s = 500e-6;
constexpr double busy_for_s = 0.1;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Lets one thread wait for a condition that another makes true. std::atomic::wait counts its
/// sleepers in a shared table, so an idle team's would cost a busy one a system call a part.
class Waiter {
 public:
  template <class Condition>
  void wait(const Condition& ready) {
    if (ready() || poll(ready)) return;
    for (asleep_.store(1); !ready(); asleep_.store(1)) futex(FUTEX_WAIT_PRIVATE);
    asleep_.store(0);
  }

  /// After a sequentially consistent store or fence that makes the condition true.
  void wake() {
    if (asleep_.load() != 0 && asleep_.exchange(0) != 0) futex(FUTEX_WAKE_PRIVATE);
  }

 private:
  template <class Condition>
  bool poll(const Condition& ready) {
    const double start = now_seconds();
    for (double now = start; now - start < (now < busy_until_ ? spin_s : yield_s);) {
      for (int spin = 0; spin < 32; ++spin) {
        if (ready()) return true;
        relax();
      }
      if (now - start > spin_s) std::this_thread::yield();
      const double before = std::exchange(now, now_seconds());
      if (now - before > slow_yield_s) busy_until_ = now + busy_for_s;
    }
    return false;
  }

  void futex(int operation) { syscall(SYS_futex, &asleep_, operation, 1, nullptr); }

  std::atomic<std::uint32_t> asleep_ = 0;
  double busy_until_ = 0;
};

/// A thread starts with its maker's mask. A program that blocks a signal later, to wait for it,
/// must not be ended through a thread of ours.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, own);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

thread_local bool in_part = false;

/// A thread, and the part that it is offered. The count of parts offered, taken and finished only
/// grows, so a worker that slept through a part still sees a change, and stays awake for the next.
class alignas(128) Worker {
 public:
  explicit Worker(int part) : part_(part) {
    const BlockedSignals blocked;
    thread_ = std::thread(&Worker::serve, this, allowed_cpus());
  }
  ~Worker() {
    count_.store(leave);
    wake();
    thread_.join();
  }

  void offer(const TeamWork& work, const femode_t& mode) {
    work_ = work;
    mode_ = mode;
    advance(std::memory_order_release);
  }
  void wake() { worker_.wake(); }

  /// Whether this thread was the first to come for the part.
  bool run_if_offered(std::int64_t seen) {
    if (seen % stages != offered || !count_.compare_exchange_strong(seen, seen + 1)) return false;
    fesetmode(&mode_);
    work_.run(part_);
    advance(std::memory_order_seq_cst);
    return true;
  }
  void take_over() { run_if_offered(count_.load()); }

  void await_finish() {
    caller_.wait([&] { return count_.load() % stages == finished; });
  }

 private:
  enum Stage : std::uint8_t { finished, offered, taken, stages };
  static constexpr std::int64_t leave = -1;

  void advance(std::memory_order order) {
    count_.store(count_.load(std::memory_order_relaxed) + 1, order);
  }

  void serve(const cpu_set_t& mask) {
    sched_setaffinity(0, sizeof(mask), &mask);
    in_part = true;
    for (std::int64_t seen = 0; seen != leave;) {
      worker_.wait([&, last = seen] { return (seen = count_.load()) != last; });
      if (run_if_offered(seen)) caller_.wake();
    }
  }

  std::atomic<std::int64_t> count_ = 0;
  TeamWork work_;
  femode_t mode_{};  // the caller's rounding and flushing, so that any thread gives the same bits
  int part_;
  Waiter worker_;
  Waiter caller_;
  std::thread thread_;
};

class Workers {
 public:
  /// Those for parts 1 and up. Where the system allows no more threads, there are fewer.
  std::span<const std::unique_ptr<Worker>> up_to(int count) {
    try {
      while (std::ssize(all_) < std::min(count, most_)) {
        all_.push_back(std::make_unique<Worker>(all_.size() + 1));
      }
    } catch (const std::system_error&) {
      most_ = static_cast<int>(all_.size());
    }
    return std::span(all_).first(std::min(count, most_));
  }

 private:
  std::vector<std::unique_ptr<Worker>> all_;
  int most_ = omp_get_thread_limit() - 1;
};

thread_local ForeignPool borrowed;

void run_on_borrowed_threads(const TeamWork& work) {
  std::atomic<int> next = 0;
  femode_t callers{};
  fegetmode(&callers);
  auto take_parts = [&] {
    femode_t own{};
    fegetmode(&own);
    fesetmode(&callers);
    const bool nested = std::exchange(in_part, true);
    for (int part = next++; part < work.size; part = next++) work.run(part);
    in_part = nested;
    fesetmode(&own);
  };
  const auto task = [](void* callable) { (*static_cast<decltype(take_parts)*>(callable))(); };
  borrowed.run(borrowed.pool, work.size, task, &take_parts);
}

}  // namespace

BorrowedThreads::BorrowedThreads(const ForeignPool& pool)
    : before_(std::exchange(borrowed, pool)) {}
BorrowedThreads::~BorrowedThreads() { borrowed = before_; }

Range split(std::int64_t total, std::int64_t grain, int part, int parts) {
  if (parts == 1) return {0, total};
  const std::int64_t grains = ceil_div(total, grain);
  const auto start = [&](int index) { return std::min(total, grains * index / parts * grain); };
  return {start(part), start(part + 1) - start(part)};
}

void run_team(const TeamWork& work) noexcept {
  if (borrowed.run != nullptr && !in_part &&
      (borrowed.is_usable == nullptr || borrowed.is_usable())) {
    return run_on_borrowed_threads(work);
  }
  const bool nested = std::exchange(in_part, true);
  const auto workers =
      per_thread<Workers>().up_to(nested || omp_in_parallel() != 0 ? 0 : work.size - 1);
  femode_t mode{};
  fegetmode(&mode);
  // One fence for all the offers lets their cache misses overlap.
  for (const auto& worker : workers) worker->offer(work, mode);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (const auto& worker : workers) worker->wake();

  work.run(0);
  for (int part = static_cast<int>(workers.size()) + 1; part < work.size; ++part) work.run(part);
  for (const auto& worker : workers) worker->take_over();
  for (const auto& worker : workers) worker->await_finish();
  in_part = nested;
}

}  // namespace gemmate::cpu
