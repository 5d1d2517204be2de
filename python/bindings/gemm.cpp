#include "gemmate/gemm.h"

#include <nanobind/stl/pair.h>

#include <algorithm>
#include <array>

#include "arrays.h"

namespace gemmate::python {
namespace {

void raise_if_interrupted() {
  const nb::gil_scoped_acquire acquire;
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

/// A NumPy array's memory, through the buffer protocol. nb::ndarray allocates for each argument,
/// and a buffer's format is a string to build: either would cost a small product much of its time.
class Borrowed {
 public:
  Borrowed(nb::handle array, int flags) {
    if (PyObject_GetBuffer(array.ptr(), &buffer_, PyBUF_STRIDES | flags) != 0) PyErr_Clear();
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() { PyBuffer_Release(&buffer_); }

  /// Empty unless this is an aligned matrix.
  std::optional<MatrixView> as(DType type) const {
    if (buffer_.obj == nullptr || buffer_.ndim != 2) return std::nullopt;
    const std::int64_t size = size_of(type);
    const auto address = reinterpret_cast<std::intptr_t>(buffer_.buf);
    if (((address | buffer_.strides[0] | buffer_.strides[1]) & (size - 1)) != 0)
      return std::nullopt;
    return MatrixView{buffer_.buf,
                      type,
                      buffer_.shape[0],
                      buffer_.shape[1],
                      buffer_.strides[0] / size,
                      buffer_.strides[1] / size};
  }

 private:
  Py_buffer buffer_{};
};

/// The short way, for plain NumPy matrices of one floating-point type.
class NumpyGemm {
 public:
  /// Returns the result, or None if these arrays must go the general way.
  nb::object multiply(nb::handle a, nb::handle b, nb::object out, double alpha, double beta,
                      std::optional<std::string_view> precision, std::string_view kernel,
                      std::string_view device) const {
    const nb::object dtype = dtype_of(a);
    const auto* known =
        std::ranges::find(types_, dtype.ptr(), [](const auto& each) { return each.first.ptr(); });
    if (known == types_.end() || !dtype_of(b).is(dtype) ||
        (out.is_none() ? beta != 0 : !dtype_of(out).is(dtype))) {
      return nb::none();
    }
    const Borrowed a_memory(a, 0);
    const Borrowed b_memory(b, 0);
    const std::optional<MatrixView> left = a_memory.as(known->second);
    const std::optional<MatrixView> right = b_memory.as(known->second);
    if (!left || !right) return nb::none();
    if (out.is_none()) out = empty_(nb::make_tuple(left->rows, right->cols), dtype);
    const Borrowed c_memory(out, PyBUF_WRITABLE);
    const std::optional<MatrixView> result = c_memory.as(known->second);
    if (!result) return nb::none();

    const GemmOptions options = options_of(alpha, beta, precision, kernel, device);
    {
      const nb::gil_scoped_release release;
      gemm(*left, *right, *result, options);
    }
    return out;
  }

 private:
  nb::object dtype_of(nb::handle array) const {
    return array.type().is(ndarray_) ? nb::getattr(array, dtype_name_) : nb::none();
  }

  nb::object numpy_ = nb::module_::import_("numpy");
  nb::object ndarray_ = numpy_.attr("ndarray");
  nb::object empty_ = numpy_.attr("empty");
  nb::object dtype_name_ = nb::steal(PyUnicode_InternFromString("dtype"));
  std::array<std::pair<nb::object, DType>, 3> types_ = {
      {{numpy_.attr("dtype")("float32"), DType::f32},
       {numpy_.attr("dtype")("float64"), DType::f64},
       {numpy_.attr("dtype")("float16"), DType::f16}}};
};

/// `allocate` takes a number of bytes and returns an array of the GPU's library, or is None.
void multiply_foreign(const ForeignArray& a, const ForeignArray& b, const ForeignArray& c,
                      double alpha, double beta, std::optional<std::string_view> precision,
                      std::string_view kernel, std::string_view device, nb::handle allocate) {
  const GemmOptions options = options_of(alpha, beta, precision, kernel, device);
  CallerStream caller{.handle = a.stream()};
  for (const ForeignArray* other : {&b, &c}) {
    if (other->stream() != a.stream()) caller.others.push_back(other->stream());
  }
  std::vector<ForeignArray> scratch;
  if (!allocate.is_none()) {
    caller.allocate = [&](std::int64_t bytes) {
      const nb::gil_scoped_acquire acquire;
      return scratch.emplace_back(allocate(bytes), "scratch", true).contiguous();
    };
  }
  const nb::gil_scoped_release release;
  if (a.device() == "cpu") return gemm(a.matrix(), b.matrix(), c.matrix(), options);
  enqueue_gemm(a.matrix(), b.matrix(), c.matrix(), caller, options);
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
      .def_prop_ro("type", [](const ForeignArray& array) { return name_of(array.matrix().type); });
  nb::class_<NumpyGemm>(module, "NumpyGemm")
      .def(nb::init<>())
      .def("multiply", &NumpyGemm::multiply, "a"_a.none(), "b"_a.none(), "out"_a.none(), "alpha"_a,
           "beta"_a, "precision"_a.none(), "kernel"_a, "device"_a);
  module.def("gemm_foreign", &multiply_foreign, "a"_a, "b"_a, "c"_a, "alpha"_a, "beta"_a,
             "precision"_a.none(), "kernel"_a, "device"_a, "allocate"_a.none());
}

}  // namespace gemmate::python
