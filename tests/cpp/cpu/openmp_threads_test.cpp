#include "gemmate/openmp_threads.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>
#include <vector>

#include "core/host.h"
#include "core/process.h"
#include "core/team.h"
#include "support/child.h"

namespace gemmate::cpu {
namespace {

/// A new thread has its own OpenMP threads, and has seen no delay.
void on_new_thread(int openmp_threads, void (*test)()) {
  if (may_be_forked() || std::min(default_thread_count(), omp_get_thread_limit()) == 1) {
    GTEST_SKIP() << "this needs two cores, and a kernel that tells of forks";
  }
  std::thread([=] {
    omp_set_dynamic(0);
    omp_set_num_threads(openmp_threads);
    test();
  }).join();
}

bool runs_on_openmp() {
  std::vector<int> calls(5);
  std::atomic<int> in_region = 0;
  run_team(5, [&](const Team& team) {
    ++calls[team.index];
    in_region += omp_get_level();
  });
  EXPECT_EQ(calls, std::vector(5, 1));
  return in_region == 5;
}

bool region_has_all_threads() {
  std::atomic<int> arrived = 0;
#pragma omp parallel
  ++arrived;
  return arrived == omp_get_max_threads();
}

TEST(OpenMpThreads, ServeOnlyWhileItLives) {
  on_new_thread(default_thread_count(), [] {
    {
      const OpenMpThreads outer;
      { const OpenMpThreads inner; }
      EXPECT_TRUE(runs_on_openmp());
    }
    EXPECT_FALSE(runs_on_openmp());
  });
}

TEST(OpenMpThreads, AreLeftAloneIfTheirNumberDiffers) {
  on_new_thread(default_thread_count() + 1, [] {
    const OpenMpThreads threads;
    EXPECT_FALSE(runs_on_openmp());
  });
}

TEST(OpenMpThreads, DoNotHangAForkedChild) {
  on_new_thread(default_thread_count(), [] {
    const OpenMpThreads threads;
    ASSERT_TRUE(runs_on_openmp());
    EXPECT_TRUE(test::holds_in_child([] { return !runs_on_openmp() && region_has_all_threads(); }));
    EXPECT_TRUE(region_has_all_threads());
    EXPECT_TRUE(test::holds_in_child([] { return !runs_on_openmp(); }));
  });
}

TEST(OpenMpThreads, RestAfterOneWasLate) {
  on_new_thread(default_thread_count(), [] {
    static std::atomic<bool> held;
    held = false;
    pthread_t worker{};
#pragma omp parallel
    if (omp_get_thread_num() == 1) worker = pthread_self();
    // As if another process had its core.
    const auto before = std::signal(SIGUSR1, [](int) {
      held = true;
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
    });
    pthread_kill(worker, SIGUSR1);
    while (!held) std::this_thread::yield();
    const OpenMpThreads threads;
    EXPECT_TRUE(runs_on_openmp());
    EXPECT_FALSE(runs_on_openmp());
    std::signal(SIGUSR1, before);
  });
}

}  // namespace
}  // namespace gemmate::cpu
