#include "dropin/cpu_product.h"

#include <omp.h>

#include <cfenv>
#include <cmath>

#include "backends/cpu/cpu_stream.h"
#include "backends/cpu/gemm/blocked_gemm.h"
#include "backends/cpu/gemm/split_k.h"
#include "core/host.h"
#include "core/process.h"
#include "device/device.h"

namespace gemmate::dropin {
namespace {

class Workspace {
 public:
  std::byte* at_least(std::int64_t bytes) {
    if (bytes > capacity_) {
      const std::int64_t wanted = std::max(bytes, 2 * capacity_);
      buffer_ = cpu_backend().open(0, 1)->allocate(wanted);
      capacity_ = wanted;
    }
    return buffer_.get();
  }

 private:
  Buffer buffer_;
  std::int64_t capacity_ = 0;
};

template <class Real>
bool has_nan(ConstMatrixView c) {
  for (std::int64_t row = 0; row < c.rows; ++row) {
    const Real* first = static_cast<const Real*>(c.data) + row * c.row_stride;
    for (std::int64_t col = 0; col < c.cols; ++col) {
      if (std::isnan(first[col * c.col_stride])) return true;
    }
  }
  return false;
}

void multiply(const BlasCall& call, int threads) {
  if ((call.alpha == 0 || call.k == 0) && call.beta == 1) return;
  const GemmOp op = {call.a_view(), call.b_view(), call.c_view(), call.precision(),
                     Epilogue{.alpha = call.alpha, .beta = call.beta}};
  if (cpu::should_split_k(op, threads)) {
    const auto plan = cpu::plan_split_k(op, cpu::best_set(op.precision), threads);
    cpu::CpuStream stream(threads);
    return plan->enqueue(stream, per_thread<Workspace>().at_least(plan->workspace_bytes()));
  }
  const cpu::BlockedGemm gemm(op, cpu::best_set(op.precision).kernel(op.precision), threads);
  std::byte* const room = per_thread<Workspace>().at_least(gemm.workspace_bytes());
  cpu::run_team(gemm.worth_threads() ? threads : 1,
                [&gemm, room](const cpu::Team& team) { gemm.run(team, room); });
}

}  // namespace

int cpu_thread_count() {
  const int threads = per_process([] { return default_thread_count(); });
  return omp_in_parallel() != 0 ? 1 : std::min(threads, omp_get_max_threads());
}

void multiply_on_cpu(const BlasCall& call, int threads) {
  const bool was_invalid = std::fetestexcept(FE_INVALID) != 0;
  multiply(call, threads);
  if (was_invalid || std::fetestexcept(FE_INVALID) == 0) return;
  // The zeros that pad a tile meet the operands' infinities, and NumPy would warn of that.
  const auto holds_nan = call.type == DType::f64 ? has_nan<double> : has_nan<float>;
  if (!holds_nan(call.c_view())) std::feclearexcept(FE_INVALID);
}

}  // namespace gemmate::dropin
