#pragma once

#include <algorithm>

#include "backends/gpu/nvidia/gemm/ozaki/residues.h"

// How many moduli a product needs. Rounding a row a and a column b to integers spoils their product
// in proportion to their norms, while DGEMM's error goes with |a|.|b|, the sum of the terms'
// magnitudes. The ratio |a|.|b| / (norm of a * norm of b) is their overlap. One more int8 product,
// of magnitudes that are rounded down, bounds the overlap of every pair from below.
namespace gemmate::gpu::ozaki {

GEMMATE_HD int high_bits(double x) {
  return static_cast<int>(bits_as<std::uint64_t>(x) >> 32 & 0x7FFFFFFF);
}

/// A magnitude over the power of two whose exponent field is `top`, or 0 if no float is that small.
GEMMATE_HD float relative(int high_bits, int top) {
  const std::int64_t lowered = high_bits - std::int64_t{top - 127} * (1 << size_bits);
  return bits_as<float>(static_cast<std::uint32_t>(std::max<std::int64_t>(lowered, 0)) << 3);
}

/// What later kernels need to know of a row of A or a column of B.
struct Line {
  Size norm;           ///< rounded up
  float unit_in_norm;  ///< what a magnitude of 1 stands for, over the norm

  /// The power of two that brings the norm as near to the basis's limit as it may come.
  GEMMATE_HD int shift(const Basis& basis) const { return (basis.most_norm - norm) >> size_bits; }

  /// An element over about the norm.
  GEMMATE_HD float share(double x) const {
    const float magnitude = relative(high_bits(x), (norm >> size_bits) + 1023);
    return bits_as<std::int64_t>(x) < 0 ? -magnitude : magnitude;
  }
};

/// Sums over some of a line's elements, as floats, in units of the largest one's power of two.
struct Survey {
  int top = 0;  ///< the largest of their exponent fields
  int not_zero = 0;
  float magnitudes = 0;
  float squares = 0;

  template <std::size_t Count>
  GEMMATE_HD void add(const std::array<double, Count>& elements) {
    Survey some;
    for (const double x : elements) some.top = std::max(some.top, high_bits(x) >> size_bits);
    for (const double x : elements) {
      const float magnitude = relative(high_bits(x), some.top);
      some.not_zero += bits_as<std::uint64_t>(x) << 1 != 0 ? 1 : 0;
      some.magnitudes += magnitude;
      some.squares += magnitude * magnitude;
    }
    *this = joined(some);
  }

  /// The order of the two does not matter, so threads that swap their sums agree.
  GEMMATE_HD Survey joined(const Survey& other) const {
    const Survey high = top >= other.top ? *this : other;
    const Survey low = top >= other.top ? other : *this;
    const float scale = relative(low.top << size_bits, high.top);
    return {high.top, not_zero + other.not_zero, high.magnitudes + low.magnitudes * scale,
            high.squares + low.squares * scale * scale};
  }

  // The rest is for a whole line.

  GEMMATE_HD Line line() const {
    // A line of zeros has an exact product with any that is usable.
    if (!usable()) return {0, not_zero == 0 ? 0x1p40F : 0};
    const float norm = sqrtf(squares) * 1.001F;  // The sums were rounded.
    const int exponent = top - 1023 - 127;
    return {static_cast<Size>(bits_as<std::uint32_t>(norm) >> 3) + exponent * (1 << size_bits),
            1 / (units() * norm)};
  }

  /// Rounded down, and at most 127.
  GEMMATE_HD std::uint32_t magnitude(double x) const {
    if (!usable()) return not_zero == 0 ? 1 : 0;
    return static_cast<std::uint32_t>(fminf(relative(high_bits(x), top) * units(), 127));
  }

 private:
  /// It has no Inf or NaN, and its largest is so far above the denormals that they count as zero.
  GEMMATE_HD bool usable() const { return top >= 128 && top < 0x7FF; }

  /// The mean magnitude gets 24, so that a few outliers do not make all the rest 0.
  GEMMATE_HD float units() const { return 24 * static_cast<float>(not_zero) / magnitudes; }
};

/// The running sums of some neighbouring terms. DGEMM rounds each of them, so it is more accurate
/// than usual where terms soon cancel, and a sample of C's elements is examined for that.
struct RunningSums {
  float last;
  float count;
  float sums;
  float squares;
  float magnitudes;  ///< of the terms

  GEMMATE_HD void add(float term) {
    if (term != 0) *this = followed_by({term, 1, term, term * term, fabsf(term)});
  }

  GEMMATE_HD RunningSums followed_by(const RunningSums& next) const {
    return {last + next.last, count + next.count, sums + next.sums + next.count * last,
            squares + next.squares + last * (2 * next.sums + next.count * last),
            magnitudes + next.magnitudes};
  }

  /// DGEMM's likely error as a share of |a|.|b|, in units of 2^-53 and squared; NaN with no terms.
  GEMMATE_HD float squared_error() const { return 0.18F * squares / magnitudes / magnitudes; }
};

/// The RMS error that a product may have, as a share of |a|.|b|, given some `squared_error`s. It is
/// at most what summing normal numbers gives, and less for a small C, where DGEMM splits k.
template <std::size_t Count>
GEMMATE_HD float allowed_error(const std::array<float, Count>& samples, float elements, float k) {
  float sum = 0;
  float count = 0;
  for (const float sample : samples) {
    sum += sample > 0 ? sample : 0;
    count += sample > 0 ? 1 : 0;
  }
  const float units = count == 0 ? 0.5F : fminf(0.5F, 1.4F * sqrtf(sum / count));
  return 0x1p-53F * units / sqrtf(fmaxf(fminf(0x1p21F / elements, k / 256), 1));
}

/// 0 if even the most are too few.
GEMMATE_HD int moduli_needed(const Tables& tables, float least_overlap, float allowed_error) {
  for (int count = least_moduli; count <= most_moduli; ++count) {
    // A scaled line has at least half the limit's norm. Each element is off by 1 / sqrt(12).
    const auto half_limit =
        bits_as<float>((tables.basis(count).most_norm + (126 << size_bits)) << 3);
    if (half_limit * allowed_error * least_overlap >= 0.408F) return count;
  }
  return 0;
}

}  // namespace gemmate::gpu::ozaki
