#include "gemmate/openmp_threads.h"

#include <dlfcn.h>
#include <omp.h>

#include <atomic>
#include <fstream>
#include <sstream>
#include <string>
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

thread_local double rests_until = 0;
thread_local bool has_run_region = false;

/// The program may have another runtime than the one that we are linked to.
template <class Function>
Function* of_program(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

/// Also by a fork before we were loaded, which only the kernel's flag PF_FORKNOEXEC shows.
bool is_forked() {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  return fork_depth() > 0 || !(fields >> flags) || (flags & 0x40) != 0;
}

// GNU's runtime would wait in the child for threads that only the parent has.
void end_threads_before_fork() {
  if (!std::exchange(has_run_region, false)) return;
  of_program<decltype(omp_pause_resource_all)>("omp_pause_resource_all")(omp_pause_soft);
}

struct Runtime {
  using Parallel = void(void (*task)(void*), void* argument, unsigned threads, unsigned flags);

  Parallel* parallel = of_program<Parallel>("GOMP_parallel");
  int (*threads)() = of_program<int()>("omp_get_max_threads");
  int (*in_region)() = of_program<int()>("omp_in_parallel");
  int our_threads = default_thread_count();
  bool usable = !is_forked() && pthread_atfork(end_threads_before_fork, nullptr, nullptr) == 0;
};

Runtime& runtime() {
  return per_process([] { return Runtime(); });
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
  if (delay > long_delay_s) rests_until = end + rest_by_delay * delay;
}

}  // namespace

OpenMpThreads::OpenMpThreads() {
  const Runtime& openmp = runtime();
  if (openmp.usable && openmp.threads() == openmp.our_threads && openmp.in_region() == 0 &&
      now_seconds() >= rests_until) {
    borrowed_ = std::make_unique<cpu::BorrowedThreads>(cpu::ForeignPool{run_region});
  }
}

OpenMpThreads::~OpenMpThreads() = default;

}  // namespace gemmate
