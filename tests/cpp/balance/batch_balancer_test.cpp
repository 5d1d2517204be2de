#include "gemmate/batch_balancer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "balance/step_balancer.h"
#include "support/errors.h"

namespace gemmate::test {
namespace {

using Rows = std::vector<std::int64_t>;

// Takes steps whose times vary by 10%, and counts the moves.
int follow(BatchBalancer& balancer, const std::vector<RankCost>& costs, int steps) {
  std::mt19937 random(1);
  std::uniform_real_distribution noise(0.95, 1.05);
  int moves = 0;
  for (int step = 0; step < steps; ++step) {
    const std::vector<double> rows(balancer.rows().begin(), balancer.rows().end());
    std::vector<double> seconds(rows.size());
    for (std::size_t rank = 0; rank < rows.size(); ++rank) {
      seconds[rank] = costs[rank].compute_s(rows[rank]) * noise(random);
    }
    moves += balancer.observe(rows, seconds) ? 1 : 0;
  }
  return moves;
}

TEST(BatchBalancer, NearsTheBestSplitDespiteFixedCostsAndThenRests) {
  BatchBalancer balancer(256, std::vector<double>(3, 1), 1);
  for (const std::vector<RankCost>& costs : std::vector<std::vector<RankCost>>{
           {{5e-3, 1e-4}, {5e-3, 2e-4}, {1e-3, 8e-4}}, {{5e-3, 9e-4}, {9e-3, 1e-5}, {0, 2e-4}}}) {
    follow(balancer, costs, 300);
    EXPECT_LT(predict_step(costs, balancer.rows()),
              1.08 * predict_step(costs, best_split(costs, 256)));
    EXPECT_LE(follow(balancer, costs, 1000), 1);
  }
}

TEST(BatchBalancer, AHopelessRankKeepsItsLeastRowsAndComesBack) {
  BatchBalancer balancer(64, std::vector<double>(2, 1), 2);
  follow(balancer, {{0, 1e-4}, {0, 1e-1}}, 50);
  EXPECT_EQ(balancer.rows(), (Rows{62, 2}));
  follow(balancer, {{0, 1e-3}, {0, 1e-3}}, 50);
  EXPECT_NEAR(balancer.rows()[1], 32, 2);
}

TEST(BatchBalancer, SplitsKeepEveryRowAndStarveNoRank) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 1000; ++trial) {
    std::vector<double> weights(1 + random() % 6);
    for (double& weight : weights) weight = static_cast<double>(random() % 3 * (random() % 50));
    weights.back() += 1;
    const auto least = static_cast<std::int64_t>(1 + random() % 3);
    const auto total = least * std::ssize(weights) + static_cast<std::int64_t>(random() % 20);
    const Rows rows = split_rows(total, weights, least);
    ASSERT_EQ(std::reduce(rows.begin(), rows.end()), total);
    ASSERT_GE(std::ranges::min(rows), least);
  }
  EXPECT_TRUE(fails_with("3 rows", [] { split_rows(3, std::vector<double>(2, 1), 2); }));
}

}  // namespace
}  // namespace gemmate::test
