#pragma once

// Times one instruction. Cards of one architecture differ in their rates, and the runtime's
// attributes do not cover tensor cores, or cards that are sold with less than their chip has.

#include <cmath>

#include "backends/gpu/stream.h"

namespace gemmate::gpu {

struct Probe {
  static constexpr int warps = 16;
  static constexpr int chains = 4;
  static constexpr int rounds = 32;

  unsigned cycles;
  double sink;  ///< keeps the arithmetic from being dropped
};

/// The least of a few tries, since another process may take the GPU during one.
template <class Instruction>
__global__ void __launch_bounds__(32 * Probe::warps) count_cycles(Probe* probe) {
  using Sum = typename Instruction::Sum;
  await_previous_kernel();
  Sum sums[Probe::chains][4];
  // They differ, so that no chain can stand in for another.
#pragma unroll
  for (int i = 0; i < Probe::chains * 4; ++i) sums[i / 4][i % 4] = threadIdx.x + i;
  unsigned least = ~0U;
#pragma unroll 1
  for (int attempt = 0; attempt < 4; ++attempt) {
    __syncthreads();
    const long long start = clock64();
#pragma unroll 4
    for (int round = 0; round < Probe::rounds; ++round) {
#pragma unroll
      for (auto& piece : sums) Instruction::run(piece, threadIdx.x);
    }
    __syncthreads();
    least = min(least, static_cast<unsigned>(clock64() - start));
  }
  Sum total = 0;
  for (const auto& piece : sums) total += piece[0] + piece[1] + piece[2] + piece[3];
  if (threadIdx.x == 0) *probe = {least, static_cast<double>(total)};
}

/// Multiply-adds a cycle on one multiprocessor, where one warp's `Instruction::run` does
/// `Instruction::products`. Chips' rates are powers of two; rounding to one lets every run choose
/// the same kernels, and so give the same bits.
template <class Instruction>
double measure_rate(const GpuTraits& gpu) {
  const std::unique_ptr<Stream> stream = make_stream(gpu);
  const Buffer memory = allocate_on(gpu, sizeof(Probe));
  auto* const result = reinterpret_cast<Probe*>(memory.get());
  // All the shared memory, so that no block of another stream or MPS client runs beside this one.
  const Grid grid{1, 32 * Probe::warps, gpu.shared_bytes};
  Launcher(gpu).launch(count_cycles<Instruction>, grid, result);  // A rehearsal asks for that much.
  Launcher(gpu, handle_of(*stream), nullptr).launch(count_cycles<Instruction>, grid, result);
  Probe probe{};
  stream->copy(&probe, memory.get(), sizeof probe);
  stream->synchronize();
  const double products = Probe::warps * Probe::chains * Probe::rounds * Instruction::products;
  // The loop costs up to a quarter. Hopper's mma.sync, at two thirds of its wgmma, rounds down.
  return std::exp2(std::floor(std::log2(products / probe.cycles / 0.75)));
}

}  // namespace gemmate::gpu
