// "f64" promises DGEMM's accuracy on any input, however it is computed.
#include <algorithm>
#include <iostream>
#include <limits>

#include "bench/sampled_reference.h"
#include "core/text.h"
#include "device/planning.h"
#include "device/registry.h"
#include "gpu/fixtures.h"
#include "gpu/input_kinds.h"
#include "support/errors.h"
#include "support/gpus.h"

namespace gemmate::test {
namespace {

using Kind = InputKind<double>;

const Kind& kind(const std::string& name) { return input_kinds<double>().at(name); }

class Float64 : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (device_ && !has_kernel("ozaki", Precision::f64)) GTEST_SKIP() << "no int8 tensor cores";
  }

  bool falls_back(const GemmOp& op) { return OnGpu::falls_back(op, "ozaki"); }
};

class Float64Accuracy : public Float64, public ::testing::WithParamInterface<std::string> {};

TEST_P(Float64Accuracy, IsThatOfDgemm) {
  if (!has_kernel("cublas", Precision::f64))
    GEMMATE_SKIP_UNLESS_REQUIRED("cuda", "this build has no cuBLAS");
  int layout = 0;
  for (const auto [m, n, k] : std::vector<std::array<std::int64_t, 3>>{{2048, 2048, 128},
                                                                       {256, 256, 784},
                                                                       {2049, 2047, 515},
                                                                       {1537, 1539, 4099},
                                                                       {300, 411, 16001}}) {
    const GemmOp op = product(m, n, k, kind(GetParam()), layout++ % 4);
    const SampledReference reference(*device_, *stream_, op, 128);
    multiply(op, "cublas");
    const ProductErrors dgemm = reference.errors();
    const bool native = falls_back(op);
    const std::string plan = multiply(op, "ozaki");
    const ProductErrors ours = reference.errors();
    const std::string label = concat(GetParam(), " ", m, "x", n, "x", k, native ? " native" : "");
    EXPECT_LE(ours.rms, 2 * dgemm.rms) << label << ", " << plan;
    EXPECT_LE(ours.largest, 2 * dgemm.largest) << label << ", " << plan;
    std::cout << label << ": RMS " << ours.rms / dgemm.rms << " and largest "
              << ours.largest / dgemm.largest << " times DGEMM's\n";
    release_matrices();
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, Float64Accuracy, ::testing::ValuesIn(input_kind_names<double>()),
                         [](const auto& info) { return info.param; });

TEST_F(Float64, OrdinaryDataIsEmulated) {
  for (const char* name : {"normal", "positive", "rectified", "far_apart_lines", "log_normal_1"}) {
    EXPECT_FALSE(falls_back(product(700, 900, 1500, kind(name)))) << name;
  }
}

TEST_F(Float64, APlanSaysWhetherItDeclined) {
  for (const std::string name : {"normal", "diagonal"}) {
    const auto plan =
        plan_gemm(*device_, product(512, 512, 512, input_kinds<double>().at(name)), "ozaki");
    const Buffer workspace = device_->allocate(plan->workspace_bytes());
    plan->enqueue(*stream_, workspace.get());
    EXPECT_EQ(plan->declined(*stream_, workspace.get()), name == "diagonal");
  }
}

TEST_F(Float64, WithNoRoomToEmulateTheNativeKernelRuns) {
  const MatrixView square = matrix(DType::f64, 8192, 8192);
  auto plan = plan_gemm(*device_, {square, square, matrix(DType::f64, 8192, 8192), Precision::f64});
  if (plan->kernel() != "ozaki") GTEST_SKIP() << "this GPU gains nothing by emulating";
  plan = with_workspace(std::move(plan), [](std::int64_t bytes) {
    if (bytes > 0) throw std::bad_alloc();
  });
  EXPECT_NE(plan->kernel(), "ozaki");
}

TEST_F(Float64, InfAndNanFallBackAndStayInTheirRow) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  for (const double value : {infinity, -infinity, std::nan("")}) {
    const GemmOp op = product(1024, 1024, 512, with_element(kind("near_one"), value));
    EXPECT_TRUE(falls_back(op));
    multiply(op, "ozaki");
    const std::vector<double> c = read<double>(op.c);
    for (std::size_t i = 0; i < c.size(); ++i) ASSERT_EQ(std::isfinite(c[i]), i / 1024 != 700) << i;
  }
}

// The products are exact, so neither the instruction nor the order of k may change a bit.
TEST_F(Float64, MmaGivesTheBitsOfWgmma) {
  const GemmOp op = product(1029, 515, 1517, kind("log_normal_1"), 3);
  multiply(op, "ozaki");
  const std::vector<double> first = read<double>(op.c);
  const Setting older("GEMMATE_GPU_HOPPER", "off");
  const std::unique_ptr<Device> device = open_device(device_->info());
  const std::unique_ptr<KernelPlan> plan = plan_gemm(*device, op, "ozaki");
  const Buffer workspace = device->allocate(plan->workspace_bytes());
  fill(op.c, [](auto, auto) { return std::nan(""); });
  plan->enqueue(*stream_, workspace.get());
  EXPECT_TRUE(read<double>(op.c) == first);
}

TEST_F(Float64, ALargeProductGoesInPanels) {
  // Panels grow with the GPU's memory.
  const std::int64_t scale = 1 + device_->info().memory_bytes / (std::int64_t{81} << 30);
  if (device_->free_memory() < 12 * scale << 30) GTEST_SKIP() << "this GPU is too small";
  const std::int64_t k = 30011 * scale;
  const MatrixView a = matrix(DType::f64, 9001, k);
  const MatrixView b = matrix(DType::f64, k, 12007);
  stream_->run(RandomFillOp{a, 1, Distribution::normal});
  stream_->run(RandomFillOp{b, 2, Distribution::normal});
  const GemmOp op{a, b, matrix(DType::f64, 9001, 12007), Precision::f64};
  const std::string plan = multiply(op, "ozaki");
  EXPECT_TRUE(contains(plan, "panels of"));
  EXPECT_FALSE(contains(plan, "9024x") || contains(plan, "x12032")) << plan;
  EXPECT_LE(SampledReference(*device_, *stream_, op, 100).errors().largest, 0x1p-51) << plan;
}

}  // namespace
}  // namespace gemmate::test
