#include "gpu/fixtures.h"

#include <algorithm>

#include "core/host.h"
#include "core/numbers.h"
#include "core/team.h"
#include "device/planning.h"
#include "device/registry.h"
#include "support/errors.h"
#include "support/gpus.h"

namespace gemmate::test {
namespace {

std::int64_t bytes_of(ConstMatrixView matrix) {
  return size_of(matrix.type) *
         std::max(matrix.rows * matrix.row_stride, matrix.cols * matrix.col_stride);
}

}  // namespace

void OnGpu::SetUp() {
  // A required GPU that is missing makes this throw.
  const DeviceInfo info =
      matching_devices(required_gpu().empty() ? "auto" : required_gpu()).front();
  if (info.is_cpu()) GTEST_SKIP() << "no GPU: " << device_backend_status("cuda").reason;
  device_ = open_device(info);
  stream_ = device_->create_stream();
}

bool OnGpu::has_kernel(const std::string& name, Precision precision) const {
  return std::ranges::any_of(device_->kernels(), [&](const GemmKernel& kernel) {
    return kernel.name == name && std::ranges::count(kernel.precisions, precision) > 0;
  });
}

MatrixView OnGpu::matrix(DType type, std::int64_t rows, std::int64_t cols, bool transposed,
                         std::int64_t pad) {
  if (transposed) return matrix(type, cols, rows, false, pad).transposed();
  MatrixView view{nullptr, type, rows, cols, round_up(cols, pad), 1};
  view.data = buffers_.emplace_back(device_->allocate(bytes_of(view))).get();
  stream_->fill_bytes(view.data, 0xFF, bytes_of(view));
  return view;
}

void OnGpu::fill(MatrixView matrix, const Values& values) {
  std::vector<double> host(matrix.rows * matrix.cols);
  cpu::run_team(default_thread_count(), [&](const cpu::Team& team) {
    const cpu::Range rows = team.share(matrix.rows);
    for (std::int64_t row = rows.first; row < rows.end(); ++row) {
      for (std::int64_t col = 0; col < matrix.cols; ++col) {
        host[row * matrix.cols + col] = values(row, col);
      }
    }
  });
  const Buffer dense = device_->allocate(std::ssize(host) * 8);
  stream_->copy(dense.get(), host.data(), std::ssize(host) * 8);
  stream_->run(ConvertOp{{dense.get(), DType::f64, matrix.rows, matrix.cols, matrix.cols}, matrix});
  stream_->synchronize();
}

template <class Real>
std::vector<Real> OnGpu::read(ConstMatrixView matrix) {
  std::vector<Real> host(matrix.rows * matrix.cols);
  const std::int64_t bytes = std::ssize(host) * size_of(dtype_of<Real>());
  const Buffer dense = device_->allocate(bytes);
  stream_->run(
      ConvertOp{matrix, {dense.get(), dtype_of<Real>(), matrix.rows, matrix.cols, matrix.cols}});
  stream_->copy(host.data(), dense.get(), bytes);
  stream_->synchronize();
  return host;
}
template std::vector<float> OnGpu::read(ConstMatrixView);
template std::vector<double> OnGpu::read(ConstMatrixView);

std::string OnGpu::multiply(const GemmOp& op, const std::string& kernel) {
  stream_->fill_bytes(op.c.data, 0xFF, bytes_of(op.c));
  return add_product(op, kernel);
}

std::string OnGpu::add_product(const GemmOp& op, const std::string& kernel) {
  const std::unique_ptr<KernelPlan> plan = plan_gemm(*device_, op, kernel);
  if (plan->workspace_bytes() > workspace_bytes_) {
    stream_->synchronize();
    workspace_.reset();
    workspace_bytes_ = plan->workspace_bytes();
    workspace_ = device_->allocate(workspace_bytes_);
  }
  stream_->fill_bytes(workspace_.get(), 0xFF, plan->workspace_bytes());
  plan->enqueue(*stream_, workspace_.get());
  stream_->synchronize();
  return plan->describe();
}

bool OnGpu::falls_back(const GemmOp& op, const std::string& kernel) {
  const std::string plan = multiply(op, kernel);
  EXPECT_TRUE(contains(plan, "or else")) << plan;
  const std::vector<double> chosen = read<double>(op.c);
  multiply(op, plan_gemm(*device_, op, kernel)->fallback_kernel());
  return std::ranges::equal(chosen, read<double>(op.c),
                            [](double x, double y) { return x == y || (x != x && y != y); });
}

}  // namespace gemmate::test
