#pragma once

#include <vector>

#include "device/device.h"

namespace gemmate {

/// Of e = |C - the reference| / (|A||B|). Both are NaN if any element is.
struct ProductErrors {
  double rms = 0;
  double largest = 0;
};

/// A B in a wider type, for an even grid of up to `side` x `side` elements that includes the last.
class SampledReference {
 public:
  SampledReference(Device& device, Stream& stream, const GemmOp& op, std::int64_t side);

  /// Of what the op's C holds once the stream has drained.
  ProductErrors errors() const;

  /// The largest e that any order of summing may give.
  double textbook_bound() const;

 private:
  std::vector<double> download(ConstMatrixView matrix) const;

  Device& device_;
  Stream& stream_;
  GemmOp op_;
  std::vector<long double> exact_;
  std::vector<double> magnitudes_;
};

}  // namespace gemmate
