#pragma once

#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "core/random.h"

// The operands on which emulated f32 and f64 must be as accurate as the native arithmetic.
namespace gemmate::test {

/// An element of A (side 0) or of B (side 1), on a row of A or a column of B.
template <class Real>
using InputKind = std::function<Real(int side, std::int64_t line, std::int64_t k)>;

template <class Real>
const std::map<std::string, InputKind<Real>>& input_kinds() {
  static constexpr auto uniform = [](int key, std::int64_t line, std::int64_t k) {
    constexpr int digits = std::numeric_limits<Real>::digits;
    return std::ldexp(static_cast<Real>(random_bits(key, line << 32 | k) >> (64 - digits)),
                      -digits);
  };
  static constexpr auto normal = [](int side, std::int64_t line, std::int64_t k) {
    return std::sqrt(-2 * std::log(1 - uniform(side, line, k))) *
           std::cos(Real{6.2831853F} * uniform(side + 2, line, k));
  };
  // 2 to a power that is uniform in [-range, range].
  static constexpr auto scale = [](Real range, int key, std::int64_t line, std::int64_t k) {
    return std::exp2(range * (2 * uniform(key + 4, line, k) - 1));
  };
  const auto scaled_elements = [](Real range) {
    return [=](int side, auto line, auto k) {
      return normal(side, line, k) * scale(range, side, line, k);
    };
  };
  const auto log_normal = [](Real spread) {
    return [=](int side, auto line, auto k) {
      return (uniform(side + 6, line, k) - Real{0.5}) * std::exp(spread * normal(side, line, k));
    };
  };
  // Sparse activations, and sparse deltas that range from 1 down to 2^-range over the batch.
  const auto weight_gradient = [](Real range) {
    return [=](int side, auto line, auto k) {
      const Real size = side == 0 ? 1 : std::exp2(-range * uniform(8, 0, k));
      return uniform(side + 9, line, k) < 0.1F ? normal(side, line, k) * size : 0;
    };
  };
  static const auto all = [&] {
    std::map<std::string, InputKind<Real>> kinds = {
        {"normal", normal},
        {"positive", uniform},
        {"near_one", [](int side, auto line, auto k) { return 1 + uniform(side, line, k) / 64; }},
        {"scaled_lines", [](int side, auto line,
                            auto k) { return normal(side, line, k) * scale(50, side, line, 0); }},
        {"scaled_k",
         [](int side, auto line, auto k) {
           return normal(side, line, k) * scale(side == 0 ? 30 : -30, 0, 0, k);
         }},
        {"mildly_scaled_elements", scaled_elements(4)},
        {"wildly_scaled_elements", scaled_elements(30)},
        {"rectified",
         [](int side, auto line, auto k) { return std::max<Real>(normal(side, line, k), 0); }},
        {"one_outlier", [](int side, auto line,
                           auto k) { return normal(side, line, k) * (k == side ? 1e12F : 1); }},
        {"weight_gradient", weight_gradient(90)},
        {"vanishing_gradient", weight_gradient(145)},
        {"banded",
         [](int side, auto line, auto k) {
           const bool inside = side == 0 || std::abs(line % 480 + 16 - k) <= 12;
           return inside ? normal(side, line, k) * scale(4, side, line, k) : 0;
         }},
        {"diagonal", [](int side, auto line,
                        auto k) { return side == 0 || line == k ? normal(side, line, k) : 0; }},
    };
    if constexpr (std::is_same_v<Real, double>) {
      kinds["log_normal_1"] = log_normal(1);
      kinds["log_normal_2"] = log_normal(2);
      kinds["log_normal_4"] = log_normal(4);
      kinds["far_apart_lines"] = [](int side, auto line, auto k) {
        return normal(side, line, k) * scale(450, side, line, 0);
      };
      kinds["only_signs_differ"] = [](int side, auto line, auto k) {
        return std::copysign(1 + uniform(side + 6, line, k) / 64, normal(side, line, k));
      };
      // Each run of terms is nearly undone by the next.
      const auto cancelling = [](std::int64_t run) {
        return [=](int side, auto line, auto k) {
          const double sign = side == 1 && (k & run) != 0 ? -1 : 1;
          return sign * normal(side, line, k & ~run) + 1e-9 * uniform(side + 6, line, k);
        };
      };
      kinds["cancelling_at_once"] = cancelling(1);
      kinds["cancelling_soon"] = cancelling(64);
      kinds["cancelling_late"] = cancelling(256);
    }
    return kinds;
  }();
  return all;
}

/// `kind`, but for one element of A.
template <class Real>
InputKind<Real> with_element(const InputKind<Real>& kind, Real value) {
  return [=](int side, auto line, auto k) {
    return side == 0 && line == 700 && k == 300 ? value : kind(side, line, k);
  };
}

template <class Real>
std::vector<std::string> input_kind_names() {
  std::vector<std::string> names;
  for (const auto& [name, kind] : input_kinds<Real>()) names.push_back(name);
  return names;
}

}  // namespace gemmate::test
