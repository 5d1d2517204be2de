#include "broadcasting.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <string>

#include "gemmate/error.h"

namespace gemmate::python {
namespace {

using Shape = std::span<const std::int64_t>;

Shape shape_of(const AnyArray& array) { return {array.shape_ptr(), array.ndim()}; }

Shape batch_of(const AnyArray& array) {
  return shape_of(array).first(std::max<std::size_t>(array.ndim(), 2) - 2);
}

std::string spelled(Shape shape) {
  std::string text;
  for (const std::int64_t side : shape) text += (text.empty() ? "" : ", ") + std::to_string(side);
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

struct Dimension {
  std::int64_t count = 1;
  std::int64_t stride = 0;
};

Dimension dimension(const AnyArray& array, std::size_t axis) {
  return {shape_of(array)[axis], stride_of(array, axis)};
}

/// Batches are aligned at their ends. A dimension that is missing, or is 1, repeats.
Dimension batch_dimension(const AnyArray& array, std::size_t axis, std::size_t axes) {
  const std::size_t missing = axes - batch_of(array).size();
  if (axis < missing || array.shape(axis - missing) == 1) return {};
  return dimension(array, axis - missing);
}

/// The dimensions from `axis` on. A side that they lack is 1, with a contiguous matrix's stride.
MatrixView matrix_of(const AnyArray& array, std::size_t axis, bool has_rows, bool has_cols) {
  const Dimension cols = has_cols ? dimension(array, array.ndim() - 1) : Dimension{1, 1};
  const Dimension rows =
      has_rows ? dimension(array, axis) : Dimension{1, cols.count * std::abs(cols.stride)};
  return {const_cast<void*>(array.data()),
          type_of(array),
          rows.count,
          cols.count,
          rows.stride,
          cols.stride};
}

/// All but C's view and strides.
BatchedProduct broadcast_operands(const AnyArray& a, const AnyArray& b) {
  const auto mismatch = [&](const std::string& reason) {
    return InputError("cannot multiply shapes " + spelled(shape_of(a)) + " and " +
                      spelled(shape_of(b)) + ": " + reason);
  };
  if (a.ndim() == 0 || b.ndim() == 0) {
    throw mismatch("each needs at least one dimension; multiply by a scalar with *");
  }
  BatchedProduct product = {.a = matrix_of(a, batch_of(a).size(), a.ndim() > 1, true),
                            .b = matrix_of(b, batch_of(b).size(), true, b.ndim() > 1)};
  if (product.a.cols != product.b.rows) {
    throw mismatch("the last dimension of a is " + std::to_string(product.a.cols) + ", but the " +
                   (b.ndim() > 1 ? "second last" : "length") + " of b is " +
                   std::to_string(product.b.rows));
  }
  const std::size_t axes = std::max(batch_of(a).size(), batch_of(b).size());
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const Dimension left = batch_dimension(a, axis, axes);
    const Dimension right = batch_dimension(b, axis, axes);
    if (left.count != right.count && left.count != 1 && right.count != 1) {
      throw mismatch("the batches " + spelled(batch_of(a)) + " and " + spelled(batch_of(b)) +
                     " cannot be broadcast together");
    }
    product.axes.push_back({left.count == 1 ? right.count : left.count, left.stride, right.stride});
  }
  return product;
}

std::vector<std::int64_t> result_shape(const BatchedProduct& product, const AnyArray& a,
                                       const AnyArray& b) {
  std::vector<std::int64_t> shape;
  shape.reserve(product.axes.size() + 2);
  for (const BatchAxis& axis : product.axes) shape.push_back(axis.count);
  if (a.ndim() > 1) shape.push_back(product.a.rows);
  if (b.ndim() > 1) shape.push_back(product.b.cols);
  return shape;
}

}  // namespace

nb::tuple product_shape(const AnyArray& a, const AnyArray& b) {
  return nb::tuple(nb::cast(result_shape(broadcast_operands(a, b), a, b)));
}

BatchedProduct broadcast(const AnyArray& a, const AnyArray& b, const AnyArray& out) {
  BatchedProduct product = broadcast_operands(a, b);
  if (const auto shape = result_shape(product, a, b); !std::ranges::equal(shape, shape_of(out))) {
    throw InputError("out has shape " + spelled(shape_of(out)) + ", but the product of " +
                     spelled(shape_of(a)) + " and " + spelled(shape_of(b)) + " has shape " +
                     spelled(shape));
  }
  product.c = matrix_of(out, product.axes.size(), a.ndim() > 1, b.ndim() > 1);
  for (std::size_t axis = 0; axis < product.axes.size(); ++axis) {
    product.axes[axis].c_stride = stride_of(out, axis);
  }
  return product;
}

}  // namespace gemmate::python
