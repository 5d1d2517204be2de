#include "gemmate/openmp_threads.h"

#include <dlfcn.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/borrowed_threads.h"
#include "core/clock.h"
#include "core/host.h"
#include "core/process.h"

namespace gemmate {
namespace {

// A region waits for every thread, also for one whose core is taken, while our own workers leave
// their parts to the caller. After such a delay, OpenMP rests for so long that it costs little.
constexpr double long_delay_s = 500e-6;
constexpr double rest_by_delay = 100;
constexpr double longest_rest_s = 5;

thread_local double rests_until = 0;
thread_local bool has_run_region = false;

/// The program may have another runtime than the one that we are linked to.
template <class Function>
Function* of_program(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

const void* library_of(auto* function) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(function), &info);
  return info.dli_fbase;
}

void end_threads_before_fork();

struct Runtime {
  using Parallel = void(void (*task)(void*), void* argument, unsigned threads, unsigned flags);

  Parallel* parallel = of_program<Parallel>("GOMP_parallel");
  int (*threads)() = of_program<int()>("omp_get_max_threads");
  int (*in_region)() = of_program<int()>("omp_in_parallel");
  int (*pause)(omp_pause_resource_t) =
      of_program<int(omp_pause_resource_t)>("omp_pause_resource_all");
  int our_threads = default_thread_count();
  // A runtime from before OpenMP 5 cannot pause, and the function that is found is then another's.
  bool safe_to_fork = pause != nullptr && library_of(pause) == library_of(parallel) &&
                      !may_be_forked() &&
                      pthread_atfork(end_threads_before_fork, nullptr, nullptr) == 0;
};

const Runtime& runtime() {
  return per_process([] { return Runtime(); });
}

// GNU's runtime would wait in the child for threads that only the parent has.
void end_threads_before_fork() {
  if (std::exchange(has_run_region, false)) runtime().pause(omp_pause_soft);
}

bool is_usable() {
  const Runtime& openmp = runtime();
  return openmp.safe_to_fork && openmp.threads() == openmp.our_threads && openmp.in_region() == 0 &&
         now_seconds() >= rests_until;
}

void run_region(void* /*pool*/, int /*threads*/, void (*task)(void*), void* argument) {
  std::atomic<double> longest = 0;
  auto timed = [&] {
    const double start = now_seconds();
    task(argument);
    const double seconds = now_seconds() - start;
    for (double seen = 0; seen < seconds && !longest.compare_exchange_weak(seen, seconds);) {
    }
  };
  const double start = now_seconds();
  // With all of its threads, since it would end those that a smaller team leaves out.
  runtime().parallel([](void* each) { (*static_cast<decltype(timed)*>(each))(); }, &timed, 0, 0);
  has_run_region = true;
  const double end = now_seconds();
  const double delay = end - start - longest;
  if (delay > long_delay_s) rests_until = end + std::min(rest_by_delay * delay, longest_rest_s);
}

}  // namespace

OpenMpThreads::OpenMpThreads()
    : borrowed_(std::make_unique<cpu::BorrowedThreads>(
          cpu::ForeignPool{.run = run_region, .is_usable = is_usable})) {}

OpenMpThreads::~OpenMpThreads() = default;

}  // namespace gemmate
