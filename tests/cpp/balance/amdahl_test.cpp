#include <gtest/gtest.h>

#include "gemmate/bench_scaling.h"
#include "gemmate/error.h"

namespace gemmate {
namespace {

std::vector<ScalingCase> following_amdahl(double serial) {
  std::vector<ScalingCase> cases;
  for (const int workers : {1, 2, 4, 7}) {
    cases.push_back({.workers = workers, .speedup = 1 / (serial + (1 - serial) / workers)});
  }
  return cases;
}

TEST(Amdahl, TheFitFindsTheFractionThatMadeTheSpeedUps) {
  for (const double serial : {0.0, 0.03, 0.5, 1.0}) {
    EXPECT_NEAR(fit_serial_fraction(following_amdahl(serial)), serial, 1e-12);
  }
}

TEST(Amdahl, TheFractionStaysBetweenNoneAndAll) {
  EXPECT_EQ(fit_serial_fraction({{.workers = 2, .speedup = 2.2}}), 0);
  EXPECT_EQ(fit_serial_fraction({{.workers = 2, .speedup = 0.5}}), 1);
}

TEST(Amdahl, OneWorkerSaysNothing) {
  EXPECT_THROW(fit_serial_fraction({{.workers = 1, .speedup = 1}}), InputError);
}

}  // namespace
}  // namespace gemmate
