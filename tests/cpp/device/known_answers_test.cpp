#include "device/self_test/known_answers.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>

#include "backends/cpu/fusions/cpu_step.h"
#include "backends/cpu/instruction_set.h"
#include "backends/gpu/fusions/claims.h"
#include "backends/whole_step.h"
#include "bench/doctor/checks.h"
#include "core/text.h"
#include "device/planning.h"
#include "device/registry.h"
#include "ops/add.h"
#include "support/errors.h"
#include "support/gpus.h"
#include "train/training_step.h"

namespace gemmate::test {
namespace {

namespace fs = std::filesystem;

using Spoiler = std::function<void(const GemmOp&)>;

struct PlantedPlan final : KernelPlan {
  std::string kernel() const override { return name; }
  std::string fallback_kernel() const override { return fallback; }
  std::string describe() const override { return sized ? concat(name, op.c.rows) : name; }
  std::int64_t workspace_bytes() const override { return inner->workspace_bytes(); }
  void enqueue(Stream& stream, std::byte* workspace) const override {
    inner->enqueue(stream, workspace);
    spoil(op);
  }

  std::string name;
  std::string fallback;
  bool sized = false;
  GemmOp op;
  std::unique_ptr<KernelPlan> inner;
  Spoiler spoil;
};

bool full = false;
bool crashed = false;  ///< as after a bad access, when nothing works in the process

using StepSpoiler = std::function<void(const WholeStepOp&, const StepInputs&)>;

struct PlantedSteps final : WholeStepPlan {
  std::string kernel() const override { return "planted"; }
  std::int64_t steps_at_once() const override { return inner->steps_at_once(); }
  void enqueue(Stream& stream, const StepInputs& batches) override {
    inner->enqueue(stream, batches);
    spoil(op, batches);
  }

  WholeStepOp op;
  std::unique_ptr<WholeStepPlan> inner;
  StepSpoiler spoil;
};

/// Claims two nodes, and does nothing.
struct IdleClaim final : Claim {
  int nodes() const override { return 2; }
  KernelPlans plan(const StepInputs& /*inputs*/) override {
    KernelPlans plans;
    plans.push_back(open_device("cpu", 1)->plan_layer(ElementwiseOp{ops::Add::name}));
    return plans;
  }
};

/// The CPU with two entries: "plain", and "tuned", which `auto` takes and `spoil` follows.
class PlantedDevice final : public Device {
 public:
  explicit PlantedDevice(const Spoiler& spoil = [](const GemmOp&) {}) {
    add("plain", [this](const GemmOp&) { ++plain_runs; });
    add("tuned", spoil);
  }

  const DeviceInfo& info() const override { return cpu_->info(); }
  std::int64_t free_memory() override { return cpu_->free_memory(); }
  Buffer allocate(std::int64_t bytes) override { return cpu_->allocate(bytes); }
  Buffer allocate_pinned(std::int64_t bytes) override { return cpu_->allocate(bytes); }
  std::unique_ptr<Stream> create_stream() override {
    if (full) throw RunError("out of memory");
    if (crashed) throw RunError("the context is lost");
    return cpu_->create_stream();
  }
  std::unique_ptr<Event> create_event() override { return cpu_->create_event(); }
  const std::vector<GemmKernel>& kernels() const override { return kernels_; }
  std::unique_ptr<KernelPlan> plan_auto(const GemmOp& op) override { return kernels_[1].plan(op); }
  std::unique_ptr<KernelPlan> plan_layer(const LayerKernel& op) override {
    LayerKernel planted = op;
    spoil_layer(planted);
    return cpu_->plan_layer(planted);
  }
  std::unique_ptr<Claim> claim(const Graph& graph, NodeRange range,
                               const PlanSettings& settings) override {
    if (fused) return gpu::claim_nodes(*this, *fused, graph, range, settings);
    if (graph.kernel_as<ConvolutionOp>(range.first, settings.nominal_inputs()) ||
        graph.kernel_as<PoolGradientOp>(range.first, settings.nominal_inputs())) {
      if (idle_claims) return std::make_unique<IdleClaim>();
      return cpu_->claim(graph, range, settings);
    }
    return claim_whole_step(graph, range, settings, [this](const WholeStepOp& op) {
      auto plan = std::make_unique<PlantedSteps>();
      plan->op = op;
      plan->spoil = spoil_steps;
      if (spoil_steps) plan->inner = cpu::plan_cpu_step(*cpu_, op, 1);
      return plan->inner ? std::move(plan) : nullptr;
    });
  }
  bool ones_column_pays(std::int64_t /*width*/) const override { return fused.has_value(); }

  std::optional<gpu::FusedKernels> fused;  ///< with them, it claims what a GPU does
  StepSpoiler spoil_steps;                 ///< without one, it claims no steps
  std::function<void(LayerKernel&)> spoil_layer = [](LayerKernel&) {};
  bool idle_claims = false;
  int plain_runs = 0;
  bool tiles_by_size = false;
  std::string fallback_of_tuned;

 private:
  void add(const std::string& name, const Spoiler& spoil) {
    kernels_.push_back({name, {Precision::f32, Precision::bf16}, [=, this](const GemmOp& op) {
                          auto plan = std::make_unique<PlantedPlan>();
                          plan->name = name;
                          if (name == "tuned") plan->fallback = fallback_of_tuned;
                          plan->sized = tiles_by_size && name == "tuned";
                          plan->op = op;
                          plan->inner = cpu_->plan_auto(op);
                          plan->spoil = spoil;
                          return plan;
                        }});
  }

  std::unique_ptr<Device> cpu_ = open_device("cpu", 1);
  std::vector<GemmKernel> kernels_;
};

void spoil_last_element(const GemmOp& op) {
  if (op.precision != Precision::f32) return;
  *static_cast<float*>(op.c.block(op.c.rows - 1, op.c.cols - 1, 1, 1).data) += 1;
}

class KnownAnswers : public ::testing::Test {
 protected:
  KnownAnswers() { setenv("GEMMATE_CACHE", folder.c_str(), 1); }
  ~KnownAnswers() override { fs::remove_all(folder); }

  static constexpr int run_failed = 99;

  /// Starts a process, as another rank or an earlier run would be.
  pid_t start_check(const Spoiler& spoil = [](const GemmOp&) {}) const {
    const pid_t child = fork();
    if (child != 0) return child;
    PlantedDevice device(spoil);
    try {
      check_known_answers(device, key);
    } catch (const RunError&) {
      _exit(run_failed);
    }
    _exit(static_cast<int>(device.failed_kernels.size()));
  }

  static int failures_of(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  fs::path only_file() const { return *fs::directory_iterator(folder / "known-answers-3"); }

  std::string key = ::testing::UnitTest::GetInstance()->current_test_info()->name();
  fs::path folder = fs::temp_directory_path() / concat("gemmate-", key, "-", getpid());
};

TEST_F(KnownAnswers, AFaultyKernelIsReportedAndNeverChosen) {
  PlantedDevice device(spoil_last_element);
  ::testing::internal::CaptureStderr();
  check_known_answers(device, key);
  EXPECT_TRUE(contains(::testing::internal::GetCapturedStderr(), "tuned in f32 failed"));
  ASSERT_EQ(device.failed_kernels.size(), 1U);
  EXPECT_TRUE(contains(device.failed_kernels[0].message, "C(66, 44)"));

  Matrix matrix(DType::f32, 8, 8);
  const GemmOp op{matrix.view(), matrix.view(), matrix.view()};
  EXPECT_EQ(plan_gemm(device, op)->kernel(), "plain");
  EXPECT_EQ(plan_gemm(device, op, "fastest")->kernel(), "plain");
  EXPECT_TRUE(fails_with("known-answer", [&] { plan_gemm(device, op, "tuned"); }));
  EXPECT_TRUE(fails_with("known-answer", [&] { check_kernel(device, "tuned", Precision::f32); }));

  Matrix narrow(DType::bf16, 8, 8);
  const GemmOp narrow_op{narrow.view(), narrow.view(), narrow.view(), Precision::bf16};
  EXPECT_EQ(plan_gemm(device, narrow_op)->kernel(), "tuned");

  device.failed_kernels.push_back({"plain", Precision::f32, "plain too"});
  EXPECT_TRUE(fails_with("known-answer", [&] { plan_gemm(device, op); }));
}

TEST_F(KnownAnswers, AKernelThatFallsBackToAFaultyOneIsNeverChosen) {
  PlantedDevice device;
  device.fallback_of_tuned = "native";
  Matrix matrix(DType::f32, 8, 8);
  const GemmOp op{matrix.view(), matrix.view(), matrix.view()};
  EXPECT_EQ(plan_gemm(device, op)->kernel(), "tuned");

  device.failed_kernels.push_back({"native", Precision::f32, "native is wrong"});
  EXPECT_EQ(plan_gemm(device, op)->kernel(), "plain");
  EXPECT_TRUE(fails_with("native is wrong", [&] { plan_gemm(device, op, "tuned"); }));
}

TEST_F(KnownAnswers, AFaultInTheLargeTilesAloneIsFound) {
  PlantedDevice device([](const GemmOp& op) {
    if (op.c.rows > 1000) spoil_last_element(op);
  });
  device.tiles_by_size = true;
  check_known_answers(device, key);
  ASSERT_EQ(device.failed_kernels.size(), 1U);
  EXPECT_EQ(device.failed_kernels[0].precision, Precision::f32);
}

TEST_F(KnownAnswers, AKernelThatCannotStartFails) {
  PlantedDevice device([](const GemmOp&) { throw RunError("no launch"); });
  check_known_answers(device, key);
  ASSERT_EQ(device.failed_kernels.size(), 2U);
  EXPECT_TRUE(contains(device.failed_kernels[0].message, "no launch"));
}

TEST_F(KnownAnswers, AnErrorIsNoVerdict) {
  const Spoiler fail = [](const GemmOp&) { throw RunError("busy"); };
  EXPECT_EQ(failures_of(start_check(fail)), 2);
  PlantedDevice unlucky(fail);
  check_known_answers(unlucky, key);

  PlantedDevice later;
  check_known_answers(later, key);
  EXPECT_TRUE(later.failed_kernels.empty());
}

TEST_F(KnownAnswers, OneErrorCostsNoKernel) {
  int runs = 0;
  PlantedDevice device([&](const GemmOp&) {
    if (++runs == 1) throw RunError("busy");
  });
  check_known_answers(device, key);
  EXPECT_TRUE(device.failed_kernels.empty());
}

TEST_F(KnownAnswers, AFullDeviceIsNoCrash) {
  const Spoiler fill_up = [](const GemmOp&) {
    full = true;
    throw RunError("cuda failed to launch a kernel: out of memory");
  };
  for (int run = 0; run < 2; ++run) ASSERT_NE(failures_of(start_check(fill_up)), 0);
  EXPECT_EQ(failures_of(start_check()), 0);
}

TEST_F(KnownAnswers, OnlyASecondCrashRulesAKernelOut) {
  const Spoiler crash = [](const GemmOp& op) {
    if (op.precision != Precision::f32) return;
    crashed = true;
    throw RunError("an illegal address");
  };
  ASSERT_EQ(failures_of(start_check(crash)), run_failed);
  EXPECT_EQ(failures_of(start_check()), 0);

  key += " of another build";
  ASSERT_EQ(failures_of(start_check(crash)), run_failed);
  ASSERT_EQ(failures_of(start_check(crash)), run_failed);
  EXPECT_EQ(failures_of(start_check(crash)), 1);
}

TEST_F(KnownAnswers, AFaultyWholeStepIsNeverChosen) {
  const auto failures = [&](const char* name, const StepSpoiler& spoil) {
    PlantedDevice device;
    device.spoil_steps = spoil;
    check_known_answers(device, key + name);
    ExecutionContext context{device, "auto"};
    Replica replica(context, {}, {Network{{8}}.linear(8)}, nullptr);
    const Matrix samples(DType::f32, 64, 8);
    TrainingStep step(context, replica, {samples.view()}, false, plan_settings(device, "auto", 64));
    EXPECT_EQ(step.steps_at_once() > 0, device.failed_kernels.empty());
    return device.failed_kernels.size();
  };
  EXPECT_EQ(failures("sound", [](auto&, auto&) {}), 0U);
  EXPECT_EQ(failures("loss",
                     [](auto&, auto& batches) { batches.totals[batches.steps - 1].loss *= 1.01; }),
            2U);
  for (const auto buffer : {&OptimizerOp::weights, &OptimizerOp::first_moment}) {
    const StepSpoiler spoil = [=](const WholeStepOp& op, auto&) {
      static_cast<float*>(op.optimizer.*buffer)[op.layers[1].start + 5] += 0.001F;
    };
    EXPECT_EQ(failures(buffer == &OptimizerOp::weights ? "weight" : "moment", spoil), 2U);
  }
}

TEST_F(KnownAnswers, RanksShareTheCacheAndAFaultStands) {
  const std::vector<pid_t> ranks = {start_check(spoil_last_element),
                                    start_check(spoil_last_element),
                                    start_check(spoil_last_element)};
  for (const pid_t rank : ranks) EXPECT_EQ(failures_of(rank), 1);
  std::ofstream(only_file(), std::ios::app) << "tuned in f32: right\n";

  PlantedDevice device;
  check_known_answers(device, key);
  EXPECT_EQ(device.plain_runs, 0);
  EXPECT_EQ(device.failed_kernels.size(), 1U);

  PlantedDevice rebuilt;
  check_known_answers(rebuilt, key + " of another build");
  EXPECT_GT(rebuilt.plain_runs, 0);
  EXPECT_TRUE(rebuilt.failed_kernels.empty());
}

TEST_F(KnownAnswers, ADamagedLineIsTestedAgain) {
  ASSERT_EQ(failures_of(start_check()), 0);
  std::ofstream(only_file()) << "\xFF\n\ntuned in f32: rig";
  EXPECT_EQ(failures_of(start_check(spoil_last_element)), 1);
  EXPECT_EQ(failures_of(start_check(spoil_last_element)), 1);
}

TEST_F(KnownAnswers, WithoutACacheEachProcessTestsOnce) {
  std::ofstream(folder) << "not a folder";
  PlantedDevice first(spoil_last_element);
  PlantedDevice second;
  check_known_answers(first, key);
  check_known_answers(second, key);
  EXPECT_EQ(second.plain_runs, 0);
  EXPECT_EQ(second.failed_kernels.size(), 1U);
}

TEST_F(KnownAnswers, AFaultyOpRefusesTheDevice) {
  ASSERT_EQ(failures_of(start_check()), 0);
  std::ofstream(only_file(), std::ios::app) << "loss in f16: wrong: result 3 is 1\n";
  PlantedDevice device;
  EXPECT_TRUE(fails_with("loss in f16 failed", [&] { check_known_answers(device, key); }));
}

const LayerKernel each_layer[] = {ConvolutionOp{}, PoolOp{}, BatchNormOp{}, LayerNormOp{},
                                  ElementwiseOp{ops::Add::name}};

TEST_F(KnownAnswers, ALayerIsTestedOnceWhenItIsFirstPlanned) {
  PlantedDevice device;
  int plans = 0;
  device.spoil_layer = [&](LayerKernel&) { ++plans; };
  check_known_answers(device, key);
  EXPECT_EQ(plans, 0);
  for (const LayerKernel& op : each_layer) {
    plans = 0;
    plan_kernel(device, op);
    EXPECT_GT(std::exchange(plans, 0), 1);
    plan_kernel(device, op);
    EXPECT_EQ(plans, 1);
  }
}

TEST_F(KnownAnswers, AFaultyLayerIsNamed) {
  PlantedDevice device;
  device.spoil_layer = [](LayerKernel& op) {
    if (auto* convolution = std::get_if<ConvolutionOp>(&op)) convolution->epilogue.beta = 0;
    if (auto* pool = std::get_if<PoolOp>(&op)) pool->relu = false;
    if (auto* norm = std::get_if<BatchNormGradientOp>(&op)) norm->running_alpha *= 1.01;
    if (auto* norm = std::get_if<LayerNormOp>(&op)) norm->epsilon = 1e-3;
    if (auto* sum = std::get_if<ElementwiseOp>(&op)) --sum->result.rows;
  };
  check_known_answers(device, key);
  const LayerKernel* op = each_layer;
  for (const char* name :
       {"convolution", "pooling", "batch norm", "layer norm", "element-wise ops"}) {
    EXPECT_TRUE(fails_with(concat(name, " in f32 failed"), [&] { plan_kernel(device, *op++); }));
  }
}

TEST_F(KnownAnswers, AFaultyClaimOnLayersIsNeverChosen) {
  for (const bool idle : {false, true}) {
    PlantedDevice device;
    device.idle_claims = idle;
    check_known_answers(device, concat(key, idle));
    ExecutionContext context{device, "auto"};
    Replica replica(context, {}, {Network::cnn(4, 4, 1, 2)}, nullptr);
    const Matrix samples(DType::f32, 2, 16);
    Executable executable(context, replica.network().graph(Purpose::training, samples.view()), {});
    EXPECT_EQ(Planner(device, executable.graph(), {}).claim({1, 3}) == nullptr, idle);
  }
}

using Names = std::set<std::string>;

std::map<Outcome, Names> full_check(Device& device, int first = 0) {
  std::map<Outcome, Names> names;
  check_kernels_of(device, first,
                   [&](const KernelCheck& check) { names[check.outcome].insert(check.name); });
  return names;
}

TEST(FullCheck, NamesEachPlantedFaultAndNothingElse) {
  // Only the GEMM's own check has this size, so the steps that use the GEMM stay right.
  PlantedDevice device([](const GemmOp& op) {
    if (op.c.rows == 131) spoil_last_element(op);
  });
  device.spoil_layer = [](LayerKernel& op) {
    auto* norm = std::get_if<LayerNormOp>(&op);
    if (norm != nullptr && norm->x.type == DType::f64) norm->epsilon = 1e-3;
  };
  device.spoil_steps = [](const WholeStepOp& op, auto& batches) {
    if (op.precision == Precision::f32 && op.dropout > 0) batches.totals->loss *= 1.01;
  };
  auto names = full_check(device);
  EXPECT_EQ(names[Outcome::wrong],
            (Names{"tuned in f32", "layer norm in f64", "whole step of a classifier in f32"}));
  EXPECT_EQ(names[Outcome::failed], Names{});
  for (const char* name : {"tuned in bf16", "optimizer in f16", "convolution in tf32",
                           "fused layers in f32", "recorded step of a regressor in bf16"}) {
    EXPECT_TRUE(names[Outcome::right].contains(name)) << name;
  }
}

TEST(FullCheck, StopsAtAnErrorAndCanGoOnAfterIt) {
  PlantedDevice device([](const GemmOp&) { throw RunError("an illegal address"); });
  EXPECT_EQ(full_check(device)[Outcome::running], (Names{"plain in f32", "tuned in f32"}));
  auto names = full_check(device, 2);
  EXPECT_EQ(names[Outcome::right], Names{"plain in bf16"});
  EXPECT_EQ(names[Outcome::failed], Names{"tuned in bf16"});
}

TEST(FullCheck, ARecordedStepTakesTheSmallerClaimsOfAGpu) {
  std::set<std::int64_t> rows;
  PlantedDevice device([&](const GemmOp& op) { rows.insert(op.c.rows); });
  const auto none = [](const auto&) { return nullptr; };
  device.fused = {none, none, none};
  const std::unique_ptr<Stream> stream = device.create_stream();
  const std::vector<KnownAnswer> answers = recorded_step_answers(device, *stream);
  for (const KnownAnswer& answer : answers) EXPECT_EQ(answer.check(), "") << answer.name;
  EXPECT_TRUE(rows.contains(24 + 1));  // the regressor's first weight gradient, and its ones

  device.fused->optimizer = [&](const FusedOptimizerOp& op) {
    return device.plan_auto(op.gradient);  // and no update
  };
  for (const KnownAnswer& answer : answers) EXPECT_NE(answer.check().value_or(""), "");
  EXPECT_FALSE(step_answers(device, *stream).front().check().has_value());
}

TEST(FullCheck, TheCpuIsComparedWithItsPortableCode) {
  const cpu::InstructionSet* best = &cpu::best_set(Precision::f32);
  {
    const auto portable = use_portable_cpu_kernels();
    EXPECT_EQ(&cpu::best_set(Precision::f32), &cpu::portable);
  }
  EXPECT_EQ(&cpu::best_set(Precision::f32), best);
}

TEST_F(KnownAnswers, TheKeyFollowsTheGpuAndItsSettings) {
  DeviceInfo info = {.backend = "hip", .uuid = "GPU-1"};
  const std::string first = known_answers_key(info, cpu_backend());
  EXPECT_EQ(known_answers_key(info, cpu_backend()), first);
  setenv("GEMMATE_GPU_SHARED_KB", "99", 1);
  EXPECT_NE(known_answers_key(info, cpu_backend()), first);
  unsetenv("GEMMATE_GPU_SHARED_KB");
  info.uuid = "GPU-2";
  EXPECT_NE(known_answers_key(info, cpu_backend()), first);
}

TEST_F(KnownAnswers, EveryKernelOfEveryGpuGivesThem) {
  const std::vector<DeviceInfo> devices = matching_devices("auto");
  if (devices.front().is_cpu()) GEMMATE_SKIP_UNLESS_REQUIRED(required_gpu(), "no GPU");
  for (const DeviceInfo& info : devices) {
    const std::unique_ptr<Device> device = open_device(info);
    for (const KernelFailure& failure : device->failed_kernels) ADD_FAILURE() << failure.message;
    for (const Precision precision :
         {Precision::f64, Precision::f32, Precision::tf32, Precision::bf16, Precision::f16}) {
      const ConstMatrixView x = {.type = storage_type(precision)};
      for (const LayerKernel& op : {LayerKernel(ConvolutionOp{.precision = precision}),
                                    {PoolOp{.x = x}},
                                    {BatchNormOp{.x = x}},
                                    {LayerNormOp{.x = x}},
                                    {ElementwiseOp{.function = ops::Add::name, .a = x}}}) {
        EXPECT_NO_THROW(check_layer_answer(*device, op, false));
        EXPECT_TRUE(check_layer_answer(*device, op, true));
      }
    }
  }
  EXPECT_GT(fs::file_size(only_file()), 0U);
}

}  // namespace
}  // namespace gemmate::test
