#pragma once

#include <cstdint>

namespace gemmate::cpu {

/// Multiplies and adds in registers, as fast as the core can. Returns the operations done.
template <class Simd>
std::int64_t multiply_add_in_registers(std::int64_t rounds) {
  using Vector = typename Simd::Vector;
  // More than any core's latency times its ports.
  constexpr int chains = Simd::tile_rows * Simd::tile_vectors < 16 ? 12 : 24;
  const volatile typename Simd::Real unknown = 0.5;
  const Vector half = Simd::broadcast(unknown);
  Vector sums[chains];
  for (Vector& sum : sums) sum = Simd::broadcast(unknown);
  for (std::int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = Simd::fma(sum, half, half);
  }
  Vector total{};
#pragma GCC unroll 24
  for (const Vector& sum : sums) total += sum;
  [[maybe_unused]] const volatile Vector kept = total;
  return 2 * rounds * chains * Simd::lanes;
}

}  // namespace gemmate::cpu
