// The second half of a product whose k was split: a sum in a fixed order, then the epilogue.

#include "backends/gpu/gemm/output.cuh"

namespace gemmate::gpu {
namespace {

constexpr int threads = 128;

struct Finishing {
  Output output;
  const void* parts;
  std::int64_t row_stride;
  std::int64_t split_stride;
  int count;
  int lanes;  ///< that share a quad
  float scale;
};

template <class Out>
__global__ void __launch_bounds__(threads) finish(const Finishing job) {
  using Real = AccumulatorOf<Out>;
  __shared__ Quad<Real> staged[threads];
  const MatrixView& c = job.output.c;
  const std::int64_t quads_across = ceil_div(c.cols, 4);
  const unsigned quads = threads / job.lanes;
  const std::int64_t quad = std::int64_t{blockIdx.x} * quads + threadIdx.x % quads;
  const int lane = threadIdx.x / quads;
  const std::int64_t row = quad / quads_across;
  const std::int64_t col = quad % quads_across * 4;
  await_previous_kernel();
  if (!job.output.guard.open()) return;

  // The parts' rows are padded to whole quads.
  const Real* parts = static_cast<const Real*>(job.parts) + row * job.row_stride + col;
  Quad<Real> sum{};
  const auto add = [&](const Quad<Real> part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
  };
  const int turns = row < c.rows ? (job.count - lane + job.lanes - 1) / job.lanes : 0;
#pragma unroll 4
  for (int turn = 0; turn < turns; ++turn) {
    add(*reinterpret_cast<const Quad<Real>*>(parts + (lane + turn * job.lanes) * job.split_stride));
  }
  if (job.lanes > 1) {
    if (lane > 0) staged[threadIdx.x] = sum;
    __syncthreads();
    for (int other = 1; lane == 0 && other < job.lanes; ++other) {
      add(staged[other * quads + threadIdx.x]);
    }
  }
  if (row >= c.rows || lane > 0) return;
  for (Real& each : sum.at) each *= job.scale;
  staged[threadIdx.x] = sum;
  store_as<Out, 1>(job.output, StagedQuads<Real>{staged + threadIdx.x, 0, static_cast<int>(row), 0,
                                                 static_cast<int>(col), 0});
}

}  // namespace

void finish_sums(Launcher& launcher, const Output& parts, int count, const Output& output,
                 float scale) {
  const int lanes = finishing_lanes(launcher.gpu(), output.c.rows * output.c.cols, count);
  const Grid grid{ceil_div(output.c.rows * ceil_div(output.c.cols, 4) * lanes, threads), threads};
  visit_float_type(output.c.type, [&]<class Out>(Out) {
    launcher.launch(
        finish<Out>, grid,
        {output, parts.c.data, parts.c.row_stride, parts.split_stride, count, lanes, scale});
  });
}

}  // namespace gemmate::gpu
