#pragma once

#include <cstdint>

#include "device/device.h"
#include "gemmate/matmul.h"

namespace gemmate {

/// A row-major matrix in a file without a name, which other ranks on this host map as they would a
/// user's .npy file.
class SharedMatrix {
 public:
  SharedMatrix(DType type, std::int64_t rows, std::int64_t cols);

  const OutputBlock& as_output() const { return block_; }
  InputBlock as_input() const { return {block_.view, 0, 0, block_.file}; }

 private:
  Buffer mapping_;
  OutputBlock block_;
};

}  // namespace gemmate
