#include "backends/cpu/team.h"

#include <gtest/gtest.h>

#include <chrono>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

namespace gemmate::cpu {
namespace {

TEST(KeptTeam, RunsEachPartOnceWithAnyNumberOfThreads) {
  for (const int threads : {1, 2, 5}) {
    keep_team(threads, [] {
      for (int round = 0; round < 300; ++round) {
        std::vector<int> calls(1 + round % 7);
        run_parts(static_cast<int>(calls.size()), [&](int part) { ++calls[part]; });
        EXPECT_EQ(calls, std::vector(calls.size(), 1));
      }
    });
  }
}

TEST(KeptTeam, WakesForATeamThatNeedsAllItsMembers) {
  keep_team(3, [] {
    for (const int threads : {2, 3, 8}) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      std::vector<int> arrived(threads);
      run_team(threads, [&](const Team& team) {
        arrived[team.index] = 1;
        team.synchronize();
        EXPECT_EQ(std::reduce(arrived.begin(), arrived.end()), team.size);
        EXPECT_EQ(team.size, std::min(threads, 3));
      });
    }
  });
}

TEST(KeptTeam, PassesOnAnErrorAndLetsItsThreadsGo) {
  EXPECT_THROW(keep_team(2, [] { throw std::length_error("stop"); }), std::length_error);
  EXPECT_EQ(kept_threads(), 0);
}

}  // namespace
}  // namespace gemmate::cpu
