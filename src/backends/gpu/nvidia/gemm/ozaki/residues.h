#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "core/host_device.h"
#include "core/numbers.h"

// The arithmetic of Ozaki, Uchino and Imamura's scheme (arXiv 2504.08009). Scaled to integers, A
// and B are multiplied modulo several numbers that fit a byte, and the Chinese remainder theorem
// gives the exact product. It is nearly all in integers, since many cards are slow at f64.
namespace gemmate::gpu::ozaki {

/// Fewer never reach DGEMM's accuracy on numbers of random sign.
inline constexpr int least_moduli = 14;
inline constexpr int most_moduli = 20;
/// No sum of so many products of residues, each up to 128 in magnitude, overflows 32 bits.
inline constexpr std::int64_t most_depth = (1 << 17) - 128;

/// Little-endian, in two's complement.
template <int Words>
using Integer = std::array<std::uint32_t, Words>;
using Wide = Integer<5>;

/// Orders as a positive number does: its exponent, over 20 bits of its mantissa.
using Size = std::int32_t;
inline constexpr int size_bits = 20;

GEMMATE_HD std::uint32_t high_product(std::uint32_t x, std::uint32_t y) {
  return static_cast<std::uint32_t>(std::uint64_t{x} * y >> 32);
}

GEMMATE_HD std::uint32_t add_byte_products(std::uint32_t x, std::uint32_t y, std::uint32_t sum) {
#if defined(__CUDA_ARCH__)
  return __dp4a(x, y, sum);
#else
  for (int bit = 0; bit < 32; bit += 8) sum += (x >> bit & 255) * (y >> bit & 255);
  return sum;
#endif
}

GEMMATE_HD int leading_zeros(std::uint32_t word) {
#if defined(__CUDA_ARCH__)
  return __clz(static_cast<int>(word));
#else
  return std::countl_zero(word);
#endif
}

class Modulus {
 public:
  constexpr Modulus() = default;
  constexpr explicit Modulus(std::uint32_t value)
      : value_(value), reciprocal_(0xFFFFFFFFU / value + 1) {
    std::uint32_t power = 1;
    for (int byte = 0; byte < 12; ++byte) {
      powers_[byte / 4] |= power << byte % 4 * 8;
      if (byte % 4 == 3) minus_top_bit_[byte / 4] = value - power * 128 % value;
      power = power * 256 % value;
    }
  }

  constexpr std::uint32_t value() const { return value_; }

  /// Of `number` + `offset`, from 0 up.
  template <std::size_t Words>
  GEMMATE_HD std::uint32_t residue(const std::array<std::uint32_t, Words>& number,
                                   std::uint32_t offset = 0) const {
    std::uint32_t sum = minus_top_bit_[Words - 1] + offset;
    for (std::size_t i = 0; i < Words; ++i) {
      // Flipping the sign bit adds its weight, and leaves a number that is not negative.
      sum = add_byte_products(number[i] ^ (i + 1 == Words ? 1U << 31 : 0), powers_[i], sum);
    }
    return sum - high_product(sum, reciprocal_) * value_;  // exact for a sum under 2^24
  }

  /// The residues of four numbers, as signed bytes.
  GEMMATE_HD std::uint32_t signed_residues(const Integer<3>* four) const {
    std::uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes += residue(four[i], 128) << i * 8;
    return bytes ^ 0x80808080U;
  }

 private:
  std::uint32_t value_ = 1;
  std::uint32_t reciprocal_ = 0;
  Integer<3> powers_{};  ///< of 256, a byte each
  Integer<3> minus_top_bit_{};
};

/// No two have a common factor.
inline constexpr std::array<std::uint32_t, most_moduli> modulus_values = {
    256, 255, 253, 251, 247, 241, 239, 233, 229, 227,
    223, 217, 211, 199, 197, 193, 191, 181, 179, 173};

/// What the remainder theorem needs for the first `count` moduli, whose product is P.
struct Basis {
  static constexpr int fraction_bits = 19;

  std::array<Wide, most_moduli> weights{};  ///< 1 modulo its own modulus, and 0 modulo the others
  std::array<std::uint32_t, most_moduli> fractions{};  ///< the weights over P
  Wide minus_product{};
  /// Lines of up to this norm have products within 0.49 P of zero. The fractions' rounding, of up
  /// to 0.005 P, then cannot pick the wrong multiple of P.
  Size most_norm = 0;

  constexpr Basis() = default;
  constexpr explicit Basis(int count) {
    Wide all = {1};
    double bound = 0.49;
    for (int i = 0; i < count; ++i) {
      const std::uint32_t modulus = modulus_values[i];
      Wide others = {1};
      std::uint32_t residue = 1;
      for (int j = 0; j < count; ++j) {
        if (j == i) continue;
        others = times(others, modulus_values[j]);
        residue = residue * modulus_values[j] % modulus;
      }
      std::uint32_t inverse = 1;
      while (residue * inverse % modulus != 1) ++inverse;
      weights[i] = times(others, inverse);
      fractions[i] = ((inverse << fraction_bits) + modulus / 2) / modulus;
      all = times(all, modulus);
      bound *= modulus;
    }
    minus_product = negated(all);
    double root = 0x1p80;
    for (int step = 0; step < 40; ++step) root = (root + bound / root) / 2;
    most_norm = static_cast<Size>(std::bit_cast<std::uint64_t>(root) >> 32) - (1023 << size_bits);
  }

  static constexpr Wide negated(Wide number) {
    std::uint64_t carry = 1;
    for (std::uint32_t& word : number) {
      carry += ~word;
      word = static_cast<std::uint32_t>(carry);
      carry >>= 32;
    }
    return number;
  }

 private:
  static constexpr Wide times(Wide number, std::uint32_t factor) {
    std::uint64_t carry = 0;
    for (std::uint32_t& word : number) {
      carry += std::uint64_t{word} * factor;
      word = static_cast<std::uint32_t>(carry);
      carry >>= 32;
    }
    return number;
  }
};

struct Tables {
  std::array<Modulus, most_moduli> moduli;
  std::array<Basis, most_moduli - least_moduli + 1> bases;

  constexpr Tables() {
    for (int i = 0; i < most_moduli; ++i) moduli[i] = Modulus(modulus_values[i]);
    for (int count = least_moduli; count <= most_moduli; ++count) {
      bases[count - least_moduli] = Basis(count);
    }
  }

  constexpr const Basis& basis(int count) const { return bases[count - least_moduli]; }
};

/// `x` 2^`shift`, to the nearest integer, which must be under 2^95. A denormal is taken for
/// 2^-1023.
GEMMATE_HD Integer<3> scaled_integer(double x, int shift) {
  const auto bits = bits_as<std::uint64_t>(x);
  const int left = static_cast<int>(bits >> 52 & 0x7FF) - 1075 + shift;
  const int right = left >= 0 ? 0 : left < -63 ? 63 : -left;
  const std::uint64_t mantissa = (bits << 11 | std::uint64_t{1} << 63) >> 11;
  const auto kept = static_cast<std::int64_t>((mantissa + (1ULL << right >> 1)) >> right);
  const auto whole = static_cast<__uint128_t>(bits >> 63 != 0 ? -kept : kept)
                     << (left > 0 ? left & 63 : 0);
  return {static_cast<std::uint32_t>(whole), static_cast<std::uint32_t>(whole >> 32),
          static_cast<std::uint32_t>(whole >> 64)};
}

/// Builds an element of the product from its residues.
class Remainders {
 public:
  GEMMATE_HD void add(const Basis& basis, int index, std::uint32_t residue) {
    add(basis.weights[index], residue);
    multiples_ += basis.fractions[index] * residue;
  }

  /// Divided by 2^`shift`, and rounded to nearest.
  GEMMATE_HD double value(const Basis& basis, int shift) {
    add(basis.minus_product, multiples_ >> Basis::fraction_bits);
    Wide total;
    std::uint64_t carry = 0;
    for (int i = 0; i < 5; ++i) {
      carry += sums_[i];
      total[i] = static_cast<std::uint32_t>(carry);
      carry >>= 32;
    }
    const bool negative = total[4] >> 31 != 0;
    if (negative) total = Basis::negated(total);

    // Three words from the first that is not zero hold more than a mantissa. The rest only break
    // ties.
    int exponent = 64 - shift;
    for (int turn = 0; turn < 2; ++turn) {
      if (total[4] != 0) break;
      total = {0, total[0], total[1], total[2], total[3]};
      exponent -= 32;
    }
    const int spare = leading_zeros(total[4]);
    const std::uint64_t rest = std::uint64_t{total[2]} << spare;
    const bool inexact = (static_cast<std::uint32_t>(rest) | total[1] | total[0]) != 0;
    const std::uint64_t leading =
        (std::uint64_t{total[4]} << 32 | total[3]) << spare | rest >> 32 | (inexact ? 1 : 0);
    const double magnitude = ldexp(static_cast<double>(leading), exponent + 32 - spare);
    return negative ? -magnitude : magnitude;
  }

 private:
  GEMMATE_HD void add(const Wide& weight, std::uint32_t factor) {
    for (int i = 0; i < 5; ++i) sums_[i] += std::uint64_t{weight[i]} * factor;
  }

  std::array<std::uint64_t, 5> sums_{};
  std::uint32_t multiples_ = 1 << (Basis::fraction_bits - 1);  ///< of P, with a half for rounding
};

}  // namespace gemmate::gpu::ozaki
