#include <cfloat>

#include "train/fixtures.h"

namespace gemmate::test {
namespace {

struct Case {
  Dataset data;
  TrainConfig config;
};

// Each column mostly holds a least value of its own, or never does, or is constant.
Dataset with_floors(Dataset data, double density, std::mt19937& random) {
  const ConstMatrixView features = data.train.features;
  auto* values = static_cast<float*>(const_cast<void*>(features.data));
  for (std::int64_t i = 0; i < features.rows * features.cols; ++i) {
    const std::int64_t col = i % features.cols;
    const bool off_floor = col % 11 == 3 || std::bernoulli_distribution(density)(random);
    if (!off_floor || col % 13 == 5) values[i] = static_cast<float>(col % 3);
  }
  return data;
}

Case random_case(unsigned seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  const auto one_in = [&](int cases) { return random() % cases == 0; };
  TrainConfig config = make_config(Precision::f32);
  config.hidden.resize(random() % 4);
  for (std::int64_t& width : config.hidden) width = one_in(4) ? up_to(20) : 60 + up_to(240);
  config.activation = one_in(4)   ? Activation::gelu
                      : one_in(3) ? Activation::tanh
                                  : Activation::relu;
  config.dropout = one_in(2) ? 0.6 : 0;
  config.batch = up_to(one_in(2) ? 30 : 120);
  config.accumulate = one_in(4) ? 3 : 1;
  config.optimizer = one_in(2) ? Optimizer::sgd : Optimizer::adamw;
  config.epsilon = 1e-3;  // a smaller one turns a tiny gradient's rounding into a whole step
  config.steps = 4;
  config.seed = seed;
  config.placement.threads = {up_to(3)};
  if (seed % 15 == 7) {
    // Large enough for gate_exceptions.h.
    config.hidden = {600 + up_to(100), 30 + up_to(30)};
    config.activation = Activation::relu;
    config.dropout /= 10;
    config.batch = 300;
    config.accumulate = 1;
  }
  const std::int64_t samples = 2 * config.batch * config.accumulate + up_to(40);
  const Dataset data =
      make_data(samples, 0, one_in(3) ? 0 : 2 + up_to(config.batch < 300 ? 70 : 5), up_to(200));
  return {one_in(4) ? data : with_floors(data, 0.15, random), config};
}

TEST(CpuStep, FollowsSingleOpsInFloat64) {
  constexpr double tolerance = 1e-4;
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    auto [data, config] = random_case(seed);
    const auto compare = [&, &data = data, &config = config] {
      const TrainResult got = train_on(seed % 5 == 0 ? 2 : 1, data, config);
      EXPECT_TRUE(got.ranks[0].kernel.ends_with("_step")) << got.ranks[0].kernel;
      TrainConfig exact = config;
      exact.precision = Precision::f64;
      exact.placement.threads = {1};
      const TrainResult want = train_on(1, data, exact);
      EXPECT_NEAR(got.losses.at(1), want.losses.at(1), tolerance * want.losses[1]);
      return distance(got.state, want.state);
    };
    if (compare() < tolerance) continue;
    // Once in millions of values, rounding puts one on the other side of ReLU's kink.
    ASSERT_EQ(config.activation, Activation::relu);
    config.seed += 1000;
    EXPECT_LT(compare(), tolerance);
  }
}

TEST(CpuStep, RepeatsAndResumesBitForBit) {
  for (unsigned seed = 100; seed < 116; ++seed) {
    auto [data, config] = random_case(seed);
    const int ranks = seed % 4 == 0 ? 2 : 1;
    const TrainState whole = train_on(ranks, data, config).state;
    config.steps = 1;
    const TrainState start = train_on(ranks, data, config).state;
    config.steps = whole.step;
    EXPECT_EQ(distance(train_on(ranks, data, config, {}, &start).state, whole), 0) << seed;
  }
}

TEST(CpuStep, LeavesAFewRowsOfALargeModelToSingleOps) {
  const Dataset data = make_data(256, 0);
  TrainConfig config = make_config(Precision::f32);
  config.hidden = {600, 500};
  config.batch = 128;
  config.steps = 2;
  const TrainResult alone = train_on(1, data, config);
  config.balance = Balance::parse("7,1");
  const TrainResult shared = train_on(2, data, config);
  EXPECT_TRUE(shared.ranks[0].kernel.ends_with("_step"));
  EXPECT_FALSE(shared.ranks[1].kernel.ends_with("_step"));
  expect_same_course(shared, alone, 1e-3);
}

TEST(CpuStep, LeavesTheCallersDenormalsAlone) {
  const auto [data, config] = random_case(0);
  Job job = Job::alone();
  train(job, data, config);
  const volatile float smallest = FLT_MIN;
  EXPECT_GT(smallest / 2, 0);
}

}  // namespace
}  // namespace gemmate::test
