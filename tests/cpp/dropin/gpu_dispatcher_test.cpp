#include "dropin/run/gpu_dispatcher.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "device/registry.h"
#include "gemmate/error.h"

namespace gemmate::dropin {
namespace {

/// What the pretended GPU does, and what has been asked of it.
struct Script {
  double gain = 3;
  double rate = 1;
  bool capturing = false, has_memory = true, opens = true, launches = true, declines = false;
  std::string shortage, kernels_complaint;  ///< of opening
  int opened = 0, planned = 0, permits = 0;
};

struct GainingPlan final : KernelPlan {
  GainingPlan(std::unique_ptr<KernelPlan> plan, const Script& script)
      : plan(std::move(plan)), script(script) {}
  std::string kernel() const override { return plan->kernel(); }
  std::int64_t workspace_bytes() const override { return plan->workspace_bytes(); }
  double gain_over_native() const override { return script.gain; }
  bool declined(Stream&, const std::byte*) const override { return script.declines; }
  void enqueue(Stream& stream, std::byte* workspace) const override {
    if (!script.launches) throw RunError("no launch");
    plan->enqueue(stream, workspace);
  }

  std::unique_ptr<KernelPlan> plan;
  const Script& script;
};

struct GainingDevice final : Device {
  explicit GainingDevice(Script& script) : script(script) {}
  const DeviceInfo& info() const override { return cpu->info(); }
  std::int64_t free_memory() override { return 0; }
  Buffer allocate(std::int64_t) override { return nullptr; }
  Buffer allocate_pinned(std::int64_t) override { return nullptr; }
  std::unique_ptr<Stream> create_stream() override { return cpu->create_stream(); }
  std::unique_ptr<Event> create_event() override { return nullptr; }
  const std::vector<GemmKernel>& kernels() const override { return cpu->kernels(); }
  std::unique_ptr<KernelPlan> plan_auto(const GemmOp& op) override {
    ++script.planned;
    EXPECT_EQ(script.permits, 1);
    return std::make_unique<GainingPlan>(cpu->plan_auto(op), script);
  }

  Script& script;
  std::unique_ptr<Device> cpu = open_device("cpu", 1);
};

struct ScriptedContext final : GpuContext {
  struct Permit final : Interface {
    explicit Permit(int& count) : count(++count) {}
    ~Permit() override { --count; }
    int& count;
  };

  explicit ScriptedContext(Script& script) : script(script) {}
  double native_rate(Precision) const override { return script.rate; }
  std::unique_ptr<Interface> permit_during_capture() override {
    return std::make_unique<Permit>(script.permits);
  }
  bool is_capturing(void*) override { return script.capturing; }
  std::unique_ptr<Device> open() override {
    ++script.opened;
    if (!script.opens) throw InputError("no code");
    if (!script.shortage.empty()) throw InputError(script.shortage);
    auto device = std::make_unique<GainingDevice>(script);
    if (!script.kernels_complaint.empty())
      device->failed_kernels.push_back({"other", Precision::f32, script.kernels_complaint});
    return device;
  }
  Buffer workspace(void*, std::int64_t bytes) override {
    EXPECT_EQ(script.permits, 1);
    return script.has_memory ? cpu->allocate(bytes) : nullptr;
  }

  Script& script;
  std::unique_ptr<Device> cpu = open_device("cpu", 1);
};

class Dispatching : public testing::Test {
 protected:
  /// Of a product with 1,000 multiply-adds. Checks that C changes only if it is taken.
  std::string outcome(double beta = 0, std::int64_t lda = 10) {
    const std::vector<double> ones(200, 1);
    std::vector<double> c(100, -1);
    const Refusal refusal =
        dispatcher.take({.call = {DType::f64, by_columns, as_stored, as_stored, 10, 10, 10, 1,
                                  ones.data(), lda, ones.data(), 10, beta, c.data(), 10},
                         .last_check = [](const void* text) { return static_cast<Refusal>(text); },
                         .subject = last_word,
                         .spoiled = &spoiled});
    EXPECT_EQ(c, std::vector<double>(100, refusal != nullptr ? -1 : 10 - beta));
    return refusal != nullptr ? refusal : "taken";
  }

  Script script;
  GpuDispatcher dispatcher{std::make_unique<ScriptedContext>(script)};
  Refusal last_word = nullptr;
  bool spoiled = false;
};

TEST_F(Dispatching, RandomCallsMeanWhatTheyDoInCublas) {
  std::mt19937 random(1);
  const auto below = [&](int end) { return static_cast<std::int64_t>(random() % end); };
  const auto integers = [&](std::int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(below(19) - 9);
    return values;
  };
  for (int trial = 0; trial < 200; ++trial) {
    const std::int64_t m = 1 + below(20), n = 1 + below(20), k = 1 + below(20);
    const std::int64_t batch = 1 + below(3), turn_a = below(2), turn_b = below(2);
    const std::int64_t lda = (turn_a ? k : m) + below(3), ldb = (turn_b ? n : k) + below(3);
    const std::int64_t ldc = m + below(3), a_step = 500 * below(2), b_step = 510, c_step = 520;
    const auto a = integers(1600), b = integers(1600), bias = integers(m);
    const float beta = 2.0F * static_cast<float>(below(2));
    const bool biased = below(2) != 0;
    auto c = integers(1600);
    auto expected = c;
    for (std::int64_t item = 0; item < batch; ++item) {
      for (std::int64_t i = 0; i < m; ++i) {
        for (std::int64_t j = 0; j < n; ++j) {
          const std::int64_t at = item * c_step + i + j * ldc;
          expected[at] = beta * c[at] + (biased ? bias[i] : 0);
          if (beta == 0) c[at] = NAN;
          for (std::int64_t l = 0; l < k; ++l) {
            expected[at] += 3 * a[item * a_step + (turn_a ? l + i * lda : i + l * lda)] *
                            b[item * b_step + (turn_b ? j + l * ldb : l + j * ldb)];
          }
        }
      }
    }
    const BlasCall call = {DType::f32,
                           by_columns,
                           turn_a ? transposed : as_stored,
                           turn_b ? transposed : as_stored,
                           m,
                           n,
                           k,
                           3,
                           a.data(),
                           lda,
                           b.data(),
                           ldb,
                           beta,
                           c.data(),
                           ldc};
    ASSERT_STREQ(dispatcher.take({call, nullptr, biased ? bias.data() : nullptr, batch, a_step,
                                  b_step, c_step, nullptr, nullptr, &spoiled}),
                 nullptr);
    ASSERT_EQ(c, expected) << trial;
  }
  EXPECT_EQ(script.opened, 1);
}

TEST_F(Dispatching, TheSavingMustOutweighTheHostsCost) {
  script.rate = 1000 / 10e-6;
  EXPECT_EQ(outcome(), too_small);
  EXPECT_EQ(script.opened, 0);
  script.rate = 1000 / 200e-6;
  EXPECT_EQ(outcome(), "taken");
  script.gain = 1.2;
  EXPECT_EQ(outcome(), too_small);
}

TEST_F(Dispatching, AVerdictOnTheOperandsHoldsFor32CallsOfItsKind) {
  const auto taken_of = [&](int calls) {
    int taken = 0;
    for (int call = 0; call < calls; ++call) taken += outcome() == "taken" ? 1 : 0;
    return taken;
  };
  script.declines = true;
  EXPECT_EQ(taken_of(64), 2);
  script.declines = false;
  EXPECT_EQ(taken_of(33), 33);
  script.declines = true;
  EXPECT_EQ(taken_of(63), 32);
  script.capturing = true;  // in which nothing may wait
  EXPECT_EQ(taken_of(5), 5);
}

TEST_F(Dispatching, ARefusalIsPlannedOnceAndHoldsForItsKindOnly) {
  script.gain = 1.1;
  EXPECT_EQ(outcome(), no_gain);
  script.gain = 1.2;
  EXPECT_EQ(outcome(), no_gain);
  EXPECT_EQ(script.planned, 1);
  EXPECT_EQ(outcome(0, 11), "taken");
}

TEST_F(Dispatching, TheDeviceIsNotOpenedDuringACapture) {
  script.capturing = true;
  EXPECT_NE(outcome(), "taken");
  EXPECT_EQ(script.opened, 0);
  script.capturing = false;
  EXPECT_EQ(outcome(), "taken");
  script.capturing = true;
  EXPECT_EQ(outcome(), "taken");
}

TEST_F(Dispatching, ADeviceThatDoesNotOpenIsTriedOnce) {
  script.opens = false;
  EXPECT_EQ(outcome(), "no code");
  EXPECT_EQ(outcome(), "no code");
  EXPECT_EQ(script.opened, 1);
}

TEST_F(Dispatching, AGpuThatIsTooFullToOpenIsTriedEverMoreRarely) {
  script.rate = 1000 * 8;  // eight calls a second
  script.shortage = "cuda:0 has not enough free memory for 4 MB; use smaller sizes";
  for (int call = 0; call < 1000; ++call) ASSERT_EQ(outcome(), "the GPU is short of memory");
  EXPECT_EQ(script.opened, 7);
  script.shortage.clear();
  for (int call = 0; call < 1000; ++call) outcome();
  EXPECT_EQ(outcome(), "taken");
  EXPECT_EQ(script.opened, 8);
}

TEST_F(Dispatching, AShortageInAKnownAnswerTestCostsNoKernel) {
  script.rate = 1e-3;  // Each call outlasts the pause.
  script.shortage = "cuda failed to create a stream: out of memory";
  EXPECT_EQ(outcome(), "the GPU is short of memory");
  script.shortage.clear();
  script.kernels_complaint = "other could not take its test: cuda failed to launch: out of memory";
  EXPECT_EQ(outcome(), "the GPU is short of memory");
  script.kernels_complaint = "other failed its test";
  EXPECT_EQ(outcome(), "taken");
}

TEST_F(Dispatching, PassingTroublesAreNotRemembered) {
  script.has_memory = false;
  EXPECT_EQ(outcome(1), "the GPU is short of memory");
  EXPECT_FALSE(spoiled);
  script.has_memory = true;
  last_word = "exotic";
  EXPECT_EQ(outcome(), "exotic");
  last_word = nullptr;
  EXPECT_EQ(outcome(1), "taken");
  EXPECT_FALSE(spoiled);
}

TEST_F(Dispatching, AFailedLaunchSpoilsOnlyACThatIsRead) {
  script.launches = false;
  EXPECT_EQ(outcome(0), "no launch");
  EXPECT_FALSE(spoiled);
  EXPECT_EQ(outcome(1), "no launch");
  EXPECT_TRUE(spoiled);
  EXPECT_EQ(script.permits, 0);
}

}  // namespace
}  // namespace gemmate::dropin
