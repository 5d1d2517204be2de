// Networks that are too large for one kernel train with fused ops, to the plain ops' result.
#include "core/text.h"
#include "gpu/fixtures.h"
#include "train/fixtures.h"

namespace gemmate::test {
namespace {

/// How far `got` lies from `want`, as a share of the way that `want` went from `start`.
double straying(const Matrix& got, const Matrix& want, const Matrix& start) {
  const auto values = [](const Matrix& matrix) {
    return static_cast<const float*>(matrix.view().data);
  };
  double off = 0;
  double way = 0;
  for (std::int64_t i = 0; i < want.rows() * want.cols(); ++i) {
    off += std::pow(values(got)[i] - values(want)[i], 2);
    way += std::pow(values(want)[i] - values(start)[i], 2);
  }
  return std::sqrt(off / way);
}

class FusedStep : public OnGpu {
 protected:
  static TrainConfig config_in(Precision precision) {
    TrainConfig config = make_config(precision);
    config.placement.devices = {"auto"};
    config.hidden = {1024, 1000, 904};
    config.batch = 600;
    config.steps = 4;  // The third has few rows.
    config.optimizer = Optimizer::sgd;
    config.weight_decay = 0;
    return config;
  }

  static void check(const Dataset& data, const TrainConfig& config) {
    SCOPED_TRACE(concat(name_of(config.precision), ' ', join(config.hidden, "-")));
    TrainConfig first = config;
    first.steps = 1;
    const TrainState start{train_on(1, data, first).state.model};
    const TrainResult fused = train_on(1, data, config, {}, &start);
    EXPECT_EQ(train_on(1, data, config, {}, &start).ranks[0].weights_hash,
              fused.ranks[0].weights_hash);
    const Setting off("GEMMATE_WHOLE_STEP", "off");
    const TrainResult plain = train_on(1, data, config, {}, &start);

    // A rounding can open or shut a ReLU, which changes a whole term.
    const double tolerance = config.precision == Precision::f32 ? 1e-3 : 2e-2;
    expect_same_course(fused, plain, tolerance / 10);
    for (std::size_t i = 0; i < start.model.layers.size(); ++i) {
      for (const auto part : {&Layer::weight, &Layer::bias}) {
        EXPECT_LT(straying(fused.state.model.layers[i].*part, plain.state.model.layers[i].*part,
                           start.model.layers[i].*part),
                  tolerance)
            << "layer " << i;
      }
    }
  }
};

TEST_F(FusedStep, FollowsThePlainStep) {
  const Dataset data = make_data(1250, 100, 3, 700);
  for (const Precision precision : {Precision::f32, Precision::bf16, Precision::f16})
    check(data, config_in(precision));
}

TEST_F(FusedStep, FollowsItWithSlopesDropoutAndSquaredError) {
  TrainConfig config = config_in(Precision::bf16);
  config.hidden = {1100, 1024};
  config.activation = Activation::gelu;
  config.dropout = 0.2;
  check(make_data(1250, 100, 0, 640), config);
}

TEST_F(FusedStep, FollowsItWhenBatchesAreAccumulated) {
  TrainConfig config = config_in(Precision::bf16);
  config.accumulate = 2;
  check(make_data(1250, 100, 3, 700), config);
}

}  // namespace
}  // namespace gemmate::test
