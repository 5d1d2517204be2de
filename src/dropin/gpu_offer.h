#pragma once

#include <cstdint>

#include "dropin/offers.h"

namespace gemmate::dropin {

/// A valid product, or a batch of them, in the memory of the thread's GPU. C lies by columns.
struct GpuOffer {
  BlasCall call;
  void* stream = nullptr;
  const void* bias = nullptr;  ///< one for each row of C
  std::int64_t batch = 1;
  std::int64_t a_step = 0, b_step = 0, c_step = 0;  ///< elements from one product to the next

  /// A check that is too slow for the calls that we pass on anyway.
  Refusal (*last_check)(const void* subject) = nullptr;
  const void* subject = nullptr;
  /// Set by a failure that may have changed C when it was an input, so that nobody can go on.
  bool* spoiled = nullptr;
};

extern "C" [[gnu::visibility("default")]] Refusal gemmate_take_cublas(const GpuOffer& offer);

}  // namespace gemmate::dropin
