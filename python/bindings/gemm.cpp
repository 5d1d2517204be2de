#include "gemmate/gemm.h"

#include <nanobind/stl/pair.h>

#include <array>

#include "arrays.h"
#include "broadcasting.h"
#include "gemmate/error.h"
#include "gemmate/openmp_threads.h"

namespace gemmate::python {
namespace {

void raise_if_interrupted() {
  const HeldGil gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

GemmOptions options_of(double alpha, double beta, std::optional<std::string_view> precision,
                       std::string_view kernel, std::string_view device) {
  return {.alpha = alpha,
          .beta = beta,
          .precision = precision ? std::optional(parse_precision(*precision)) : std::nullopt,
          .kernel = std::string(kernel),
          .device = std::string(device),
          .poll = raise_if_interrupted};
}

/// Whether `object` is an array of floats that a kernel can take as it lies. It then is `array`.
template <class Array>
bool cast_floats(nb::handle object, Array& array) {
  return nb::try_cast(object, array, false) &&
         array.dtype().code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float) &&
         array.itemsize() <= sizeof(double) &&
         reinterpret_cast<std::uintptr_t>(array.data()) % array.itemsize() == 0;
}

/// The short way, for NumPy's own arrays. `empty` is numpy.empty. Returns None if these must go the
/// general way.
nb::object multiply_numpy(nb::handle empty, nb::handle a, nb::handle b, nb::object out,
                          double alpha, double beta, std::optional<std::string_view> precision,
                          std::string_view kernel, std::string_view device) {
  AnyArray left;
  AnyArray right;
  nb::ndarray<> result;
  if (!cast_floats(a, left) || !cast_floats(b, right) || left.dtype() != right.dtype()) {
    return nb::none();
  }
  if (out.is_none() && beta == 0) out = empty(product_shape(left, right), a.attr("dtype"));
  if (out.is_none() || !cast_floats(out, result)) return nb::none();

  const BatchedProduct product = broadcast(left, right, AnyArray(result));
  const GemmOptions options = options_of(alpha, beta, precision, kernel, device);
  const ReleasedGil release;
  batched_gemm(product.a, product.b, product.c, product.axes, options);
  return out;  // moved, so its count does not change without the GIL
}

/// Where to compute, if the caller asks for `asked`.
std::string_view device_for(const ForeignArray& a, const ForeignArray& b, const ForeignArray& c,
                            std::optional<std::string_view> asked) {
  const std::string_view device = a.device();
  for (const auto& [name, other] : {std::pair("b", &b), std::pair("out", &c)}) {
    if (other->device() == device) continue;
    throw InputError("a lies on " + a.device() + " and " + name + " on " + other->device() +
                     "; move one");
  }
  if (device == "cpu") return asked && !asked->empty() ? *asked : device;
  if (asked && asked != "auto" && asked != device && asked != device.substr(0, device.find(':'))) {
    throw InputError("the arrays lie on " + a.device() + ", not on " + std::string(*asked) +
                     "; leave `device` out, or move them");
  }
  return device;
}

void multiply_foreign(const ForeignArray& a, const ForeignArray& b, const ForeignArray& c,
                      double alpha, double beta, std::optional<std::string_view> precision,
                      std::string_view kernel, std::optional<std::string_view> device,
                      nb::handle allocate, bool uses_openmp) {
  const BatchedProduct product = broadcast(a.array(), b.array(), c.array());
  const GemmOptions options =
      options_of(alpha, beta, precision, kernel, device_for(a, b, c, device));
  std::vector<ForeignArray> scratch;
  const CallerStream caller = caller_stream(std::array{&a, &b, &c}, allocate, scratch);
  const ReleasedGil release;
  if (a.device() != "cpu")
    return enqueue_batched_gemm(product.a, product.b, product.c, product.axes, caller, options);
  std::optional<OpenMpThreads> threads;
  if (uses_openmp) threads.emplace();
  batched_gemm(product.a, product.b, product.c, product.axes, options);
}

}  // namespace

void bind_gemm(nb::module_& module) {
  nb::class_<ForeignArray>(module, "ForeignArray")
      .def(nb::init<nb::handle, const char*, bool>(), "array"_a, "name"_a, "writable"_a)
      .def_prop_ro("device", &ForeignArray::device)
      .def_prop_ro("shape",
                   [](const ForeignArray& array) {
                     return std::pair(array.matrix().rows, array.matrix().cols);
                   })
      .def_prop_ro("type", [](const ForeignArray& array) { return name_of(array.type()); });
  module.def("product_shape", [](const ForeignArray& a, const ForeignArray& b) {
    return product_shape(a.array(), b.array());
  });
  module.def("gemm_numpy", &multiply_numpy, "empty"_a, "a"_a, "b"_a, "out"_a.none(), "alpha"_a,
             "beta"_a, "precision"_a.none(), "kernel"_a, "device"_a);
  module.def("gemm_foreign", &multiply_foreign, "a"_a, "b"_a, "c"_a, "alpha"_a, "beta"_a,
             "precision"_a.none(), "kernel"_a, "device"_a.none(), "allocate"_a.none(),
             "uses_openmp"_a);
}

}  // namespace gemmate::python
