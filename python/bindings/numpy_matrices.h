#pragma once

#include <array>
#include <optional>
#include <utility>

#include "bindings.h"
#include "gemmate/matrix.h"

namespace gemmate::python {

/// Reads and makes NumPy's matrices through its C interface. DLPack, the buffer protocol and
/// numpy.empty would each add a tenth or more to the time of a 64 x 64 product.
class NumpyMatrices {
 public:
  NumpyMatrices();

  /// Empty unless this is a plain, aligned matrix of native floats, in a NumPy of a known ABI.
  std::optional<MatrixView> view(nb::handle array, bool writable) const;
  /// Uninitialised, and of the type of `like`, which has a view.
  nb::object make(nb::handle like, std::int64_t rows, std::int64_t cols) const;

 private:
  nb::object ndarray_;  // null if the ABI is unknown
  void** functions_ = nullptr;
  std::array<std::pair<nb::object, DType>, 3> types_;
};

}  // namespace gemmate::python
