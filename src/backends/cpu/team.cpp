#include "backends/cpu/team.h"

#include <algorithm>
#include <exception>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "core/numbers.h"

namespace gemmate::cpu {
namespace {

// About 20 to 50 us of spinning, then a millisecond or more in which any other thread may have the
// core.
constexpr int spins = 1000;
constexpr int yields = 2000;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Returns the first other value that it sees.
int await_change(const std::atomic<int>& word, int old) {
  for (int attempt = 0;; ++attempt) {
    if (const int value = word.load(); value != old) return value;
    if (attempt < spins) {
      relax();
    } else if (attempt < spins + yields) {
      std::this_thread::yield();
    } else {
      word.wait(old);
    }
  }
}

/// Where one kept thread gets its work. The count of parts offered, taken and finished only grows,
/// so a thread that slept through a part still sees a change, and stays awake for the next.
class alignas(64) Seat {
 public:
  /// Null sends the thread away.
  void offer(const std::function<void(int)>* work) {
    work_ = work;
    advance();
  }

  void serve(int part) {
    for (int seen = 0;;) {
      seen = await_change(count_, seen);
      if (!take(seen)) continue;
      if (work_ == nullptr) return;
      (*work_)(part);
      advance();
    }
  }

  void take_over(int part) {
    if (!take(count_.load())) return;
    (*work_)(part);
    advance();
  }

  void await_finish() const {
    if (const int seen = count_.load(); stage(seen) == taken) await_change(count_, seen);
  }

 private:
  enum Stage : std::uint8_t { finished, offered, taken, stages };
  static int stage(int count) { return count % stages; }
  static int next(int count) { return (count + 1) % (stages << 28); }

  bool take(int seen) {
    return stage(seen) == offered && count_.compare_exchange_strong(seen, next(seen));
  }
  void advance() {
    count_.store(next(count_.load(std::memory_order_relaxed)));
    count_.notify_all();
  }

  std::atomic<int> count_ = 0;
  const std::function<void(int)>* work_ = nullptr;
};

// One for each thread of the region, though the first, the caller's, is unused.
thread_local std::span<Seat> kept_seats;

}  // namespace

Range split(std::int64_t total, std::int64_t grain, int part, int parts) {
  if (parts == 1) return {0, total};
  const std::int64_t grains = ceil_div(total, grain);
  const auto start = [&](int index) { return std::min(total, grains * index / parts * grain); };
  return {start(part), start(part + 1) - start(part)};
}

void Barrier::arrive_and_wait(int threads) {
  const int generation = generation_.load();
  if (arrived_.fetch_add(1) + 1 == threads) {
    arrived_.store(0, std::memory_order_relaxed);
    generation_.fetch_add(1);
    generation_.notify_all();
    return;
  }
  await_change(generation_, generation);
}

void keep_team(int threads, const std::function<void()>& body) {
  if (threads == 1 || kept_threads() > 0) return body();
  std::vector<Seat> seats(threads);
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  if (const int index = omp_get_thread_num(); index > 0) {
    seats[index].serve(index);
  } else {
    kept_seats = std::span(seats).first(omp_get_num_threads());
    try {
      body();
    } catch (...) {
      failure = std::current_exception();
    }
    for (Seat& seat : std::exchange(kept_seats, {})) seat.offer(nullptr);
  }
  if (failure) std::rethrow_exception(failure);
}

int kept_threads() { return static_cast<int>(kept_seats.size()); }

void run_parts(int parts, const std::function<void(int part)>& work) {
  // While they are busy, the kept threads cannot serve a part's own calls.
  const std::span<Seat> seats = std::exchange(kept_seats, {});
  const int seated = std::clamp(static_cast<int>(seats.size()), 1, parts);
  for (int part = 1; part < seated; ++part) seats[part].offer(&work);
  work(0);
  for (int part = seated; part < parts; ++part) work(part);
  for (int part = 1; part < seated; ++part) seats[part].take_over(part);
  for (int part = 1; part < seated; ++part) seats[part].await_finish();
  kept_seats = seats;
}

}  // namespace gemmate::cpu
