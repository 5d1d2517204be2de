#pragma once

#include <cstdint>
#include <vector>

#include "gemmate/types.h"

namespace gemmate {

/// A product of the known-answer test. Rows of its matrices are padded to a multiple of 16.
struct KnownProduct {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  bool a_turned = false;
  bool b_turned = false;
  bool fused = false;   ///< with a bias, ReLU, and C in the operands' type
  bool sparse = false;  ///< B is mostly zeros, so that f32 may take another way
  bool narrow = false;  ///< C has the operands' type, with no epilogue
};

/// In the order in which they are asked.
std::vector<KnownProduct> known_products(Precision precision);

}  // namespace gemmate
