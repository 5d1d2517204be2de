// tests/python/torch_slow_links.py compares the recipes with a simulation in PyTorch.
#include <atomic>

#include "core/hash.h"
#include "support/errors.h"
#include "support/late_device.h"
#include "train/fixtures.h"
#include "train/history.h"
#include "train/sync/host_copy.h"
#include "train/trainer.h"

namespace gemmate::test {
namespace {

TrainConfig sending(const char* sync, int bits, Precision precision = Precision::f64) {
  TrainConfig config = make_config(precision);
  config.sync = Sync::parse(sync);
  config.send_bits = bits;
  return config;
}

// The last step of an epoch has one row, so two ranks sit it out.
TEST(SlowLinks, AveragingEveryStepOfPlainSgdIsTheExactSum) {
  const Dataset data = make_data(33, 20);
  TrainConfig config = sending("1", 32);
  config.optimizer = Optimizer::sgd;
  config.momentum = 0;
  config.dropout = 0.2;
  const TrainResult alone = train_on(1, data, config);
  config.balance = Balance::parse("1,5,2");
  const TrainResult together = train_on(3, data, config);
  expect_same_course(together, alone, 1e-12);
  EXPECT_EQ(together.local_steps, 1);
  EXPECT_EQ(alone.local_steps, 0);
}

// Adam's first step moves a weight by the rate, on all ranks alike if their gradients agree in
// sign.
TEST(SlowLinks, AdamsLocalStepsAreLongerByHowEvenlyTheRowsAreShared) {
  const Dataset data = make_data(64, 0);
  TrainConfig config = sending("1", 32);
  config.steps = 1;
  config.weight_decay = 0;
  const auto weights_after = [&](int ranks, const char* shares, double rate) {
    config.balance = Balance::parse(shares);
    config.learning_rate = rate;
    return train_on(ranks, data, config).state.model.layers.back().weight;
  };
  const Matrix before = weights_after(1, "even", 0);
  for (const auto& [ranks, shares, factor] : {std::tuple(1, "even", 1.0),
                                              {2, "even", std::sqrt(2.0)},
                                              {2, "3,1", 4 / std::sqrt(10.0)},
                                              {5, "even", 2.0}}) {
    const Matrix after = weights_after(ranks, shares, 0.01);
    double longest = 0;
    for (std::int64_t i = 0; i < after.rows(); ++i) {
      for (std::int64_t j = 0; j < after.cols(); ++j) {
        longest =
            std::max(longest, std::abs(element(after.view(), i, j) - element(before.view(), i, j)));
      }
    }
    EXPECT_NEAR(longest, 0.01 * factor, 1e-5) << ranks << " ranks, " << shares;
  }
}

TEST(SlowLinks, EveryRecipeLearnsInEveryPrecision) {
  const Dataset data = make_data(300, 100);
  for (const Precision precision : {Precision::f32, Precision::bf16}) {
    const double exact = train_on(1, data, make_config(precision)).test_loss;
    for (const auto& [sync, bits] : {std::pair("step", 4), {"step", 8}, {"5", 16}, {"5", 4}}) {
      EXPECT_NEAR(train_on(2, data, sending(sync, bits, precision)).test_loss, exact, 0.1)
          << sync << " " << bits;
    }
  }
}

TEST(SlowLinks, RunningStatisticsAreNotRounded) {
  const Dataset data = make_data(64, 0);
  TrainConfig config = sending("step", 32);
  config.network = Network{{7}}.linear(5).batch_norm().linear(3);
  config.batch_norm_group = 4;
  config.learning_rate = 0;
  config.balance = Balance::parse("3,1");
  for (const char* sync : {"step", "3"}) {
    config.sync = Sync::parse(sync);
    config.send_bits = 32;
    const TrainState whole = train_on(2, data, config).state;
    config.send_bits = 4;
    EXPECT_EQ(distance(train_on(2, data, config).state.model.layers, whole.model.layers), 0);
  }
}

TEST(SlowLinks, ACheckpointWaitsForAnAverageAndAStopBringsOneOn) {
  const Dataset data = make_data(100, 20);
  TrainConfig config = sending("40", 32);
  config.optimizer = Optimizer::sgd;  // with no moments, a checkpoint holds all there is
  config.momentum = 0;
  config.steps = 130;
  std::atomic<int> polls = 0;
  std::vector<TrainState> saved;
  TrainHooks hooks{
      .poll = [&] { return polls++ == 0 ? TrainRequest::checkpoint : TrainRequest::none; },
      .checkpoint = [&](const TrainState& state) { saved.push_back(state); }};
  const TrainResult unbroken = train_on(2, data, config, hooks);
  ASSERT_GE(saved.size(), 2);
  EXPECT_EQ(saved[0].step, 40);
  for (const TrainState& state : saved) EXPECT_TRUE(state.step % 40 == 0 || state.step == 130);
  EXPECT_EQ(train_on(2, data, config, {}, saved.data()).ranks[0].weights_hash,
            unbroken.ranks[0].weights_hash);

  hooks.poll = [] { return TrainRequest::stop; };
  const TrainResult stopped = train_on(2, data, config, hooks);
  EXPECT_TRUE(stopped.stopped);
  EXPECT_EQ(stopped.state.step, 2);
  for (const int ranks : {1, 3}) {
    EXPECT_NEAR(train_on(ranks, data, config, {}, &stopped.state).test_loss, unbroken.test_loss,
                0.02);
  }
}

// A step takes 1 ms. A stop during the warm-up leaves one timed step, which ends with the average.
TEST(SlowLinks, AnAverageCountsForAllItsStepsInTheStepTime) {
  TrainConfig config = make_config();
  config.steps = 1'000'000;
  const StepSchedule schedule(config, 160);
  History history(schedule, 0);
  history.add_round(std::vector<double>(99), 0.099);
  history.add_round(std::vector<double>(1), 0.001 + 0.5);
  history.add_average(100, 0.5);
  TrainResult result;
  history.report(result);
  EXPECT_NEAR(result.step_us, 1000 + 5000, 1e-6);
  EXPECT_NEAR(result.seconds, 0.6, 1e-12);
}

TEST(SlowLinks, EachEpochIsValidatedOnTheAverage) {
  Dataset data = make_data(100, 30);
  data.validation = data.test;
  TrainConfig config = sending("9223372036854775807", 4);
  config.epochs = 3;
  const TrainResult result = train_on(2, data, config);
  config.sync = Sync::parse("7");  // an epoch
  data.validation = {};
  for (config.epochs = 1; config.epochs <= 3; ++config.epochs) {
    EXPECT_EQ(train_on(2, data, config).test_loss,
              result.state.validation.at(config.epochs - 1).loss);
  }
}

TEST(SlowLinks, RanksMayBeParkedAndComeBack) {
  const Dataset data = make_data(100, 50);
  const std::vector<std::vector<std::int64_t>> splits = {{9, 7, 0},  {0, 0, 16}, {2, 14, 0},
                                                         {0, 3, 13}, {1, 1, 14}, {0, 16, 0}};
  for (const auto& [sync, bits] : {std::pair("local", 4), {"50", 32}, {"step", 4}}) {
    TrainConfig config = sending(sync, bits);
    config.steps = 1500;
    config.learning_rate = 1e-4;
    const double exact = train_on(1, data, config).test_loss;
    config.balance = Balance::parse("auto");
    std::atomic<std::size_t> round = 0;
    const SplitRule rule = [&](auto&&...) { return splits[round++ % splits.size()]; };
    run_ranks(3, [&](Job& job) {
      const TrainResult result = train_by_rule(job, data, config, {}, nullptr, rule);
      EXPECT_GE(result.shares.size(), 4);
      EXPECT_NEAR(result.test_loss, exact, 0.15) << config.sync.text();
    });
  }
}

TEST(SlowLinks, DivergenceAndBadSettingsAreNamed) {
  const Dataset data = make_data(100, 0, 0);
  for (const char* sync : {"step", "3"}) {
    TrainConfig config = sending(sync, 4, Precision::f32);
    config.optimizer = Optimizer::sgd;
    config.learning_rate = 1e6;
    EXPECT_TRUE(fails_with<RunError>("lower --lr", [&] { train_on(2, data, config); }));
  }
  EXPECT_TRUE(fails_with("32, 16, 8 or 4", [&] { train_on(1, data, sending("step", 5)); }));
  TrainConfig config = sending("step", 4);
  config.placement.route = Route::direct;
  EXPECT_TRUE(fails_with("--route direct", [&] { train_on(2, data, config); }));
  config.send_bf16 = true;
  EXPECT_TRUE(fails_with("only one", [&] { train_on(2, data, config); }));
}

// Plain SGD adds the sums up, and a tiny rate keeps the gradients the same. What one sum loses, the
// next makes good, so the error stays that of one step.
TEST(SlowLinks, SixteenBitsCarryTheirErrorOverAndBf16DoesNot) {
  const Dataset data = make_data(16, 0);
  TrainConfig config = sending("step", 32);
  config.optimizer = Optimizer::sgd;
  config.momentum = 0;
  config.learning_rate = 1e-9;
  config.shuffle = false;
  config.steps = 100;
  const TrainState exact = train_on(2, data, config).state;
  const auto error = [&] {
    return distance(train_on(2, data, config).state.model.layers, exact.model.layers);
  };
  config.send_bits = 16;
  const double fed_back = error();
  config.send_bf16 = true;
  EXPECT_GT(fed_back, 0);
  EXPECT_LT(fed_back, error() / 20);
}

TEST(SlowLinks, TheHostWaitsForADeviceThatRunsLate) {
  const std::unique_ptr<Device> device = late_device({});
  ExecutionContext context{*device, "auto"};
  const ParameterLayout layout(Network{{3}}.linear(2));
  const FlatTensor tensor(*device, *context.stream, layout, DType::f32);
  HostCopy copy(context, tensor);
  for (std::uint8_t round = 1; round < 4; ++round) {
    context.stream->fill_bytes(tensor.data(), round, tensor.bytes());
    std::byte* const values = copy.download();
    EXPECT_EQ(std::count(values, values + tensor.bytes(), std::byte{round}), tensor.bytes());
    std::fill_n(values, tensor.bytes(), std::byte{9});
    copy.upload();
    std::fill_n(values, tensor.bytes(), std::byte{0});
    EXPECT_EQ(tensor.hash(), hash_bytes(std::string(tensor.bytes(), 9).data(), tensor.bytes()));
  }
}

}  // namespace
}  // namespace gemmate::test
