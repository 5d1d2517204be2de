#include "numpy_matrices.h"

namespace gemmate::python {
namespace {

// What NumPy's ABIs 1 and 2 share, so that building needs no NumPy: the start of an array, two of
// its flags, and two places in the table of functions.
struct ArrayHead {
  PyObject object;
  void* data;
  int dimensions;
  Py_ssize_t* shape;
  Py_ssize_t* strides;
  PyObject* base;
  PyObject* dtype;
  int flags;
};
constexpr int aligned_flag = 0x100;
constexpr int writable_flag = 0x400;
constexpr int abi_version_slot = 0;
constexpr int new_from_descr_slot = 94;

const ArrayHead& head_of(nb::handle array) { return *reinterpret_cast<ArrayHead*>(array.ptr()); }

}  // namespace

NumpyMatrices::NumpyMatrices() {
  const nb::module_ numpy = nb::module_::import_("numpy");
  const nb::object dtype = numpy.attr("dtype");
  types_ = {{{dtype("float32"), DType::f32},
             {dtype("float64"), DType::f64},
             {dtype("float16"), DType::f16}}};
  const bool first = nb::cast<std::string>(numpy.attr("__version__")).starts_with("1.");
  const nb::object table =
      nb::module_::import_(first ? "numpy.core.multiarray" : "numpy._core.multiarray")
          .attr("_ARRAY_API");
  functions_ = static_cast<void**>(PyCapsule_GetPointer(table.ptr(), nullptr));
  if (functions_ == nullptr) throw nb::python_error();
  const unsigned abi = reinterpret_cast<unsigned (*)()>(functions_[abi_version_slot])();
  if (abi >> 24 <= 2) ndarray_ = numpy.attr("ndarray");
}

std::optional<MatrixView> NumpyMatrices::view(nb::handle array, bool writable) const {
  if (!array.type().is(ndarray_)) return std::nullopt;
  const ArrayHead& head = head_of(array);
  const int needed = aligned_flag | (writable ? writable_flag : 0);
  if (head.dimensions != 2 || (head.flags & needed) != needed) return std::nullopt;
  for (const auto& [dtype, type] : types_) {
    if (head.dtype != dtype.ptr()) continue;
    const std::int64_t size = size_of(type);
    return MatrixView{head.data,
                      type,
                      head.shape[0],
                      head.shape[1],
                      head.strides[0] / size,
                      head.strides[1] / size};
  }
  return std::nullopt;
}

nb::object NumpyMatrices::make(nb::handle like, std::int64_t rows, std::int64_t cols) const {
  using NewFromDescr =
      PyObject* (*)(PyObject * type, PyObject * dtype, int, const Py_ssize_t* shape,
                    const Py_ssize_t* strides, void* data, int flags, PyObject*);
  const std::array<Py_ssize_t, 2> shape = {rows, cols};
  PyObject* array = reinterpret_cast<NewFromDescr>(functions_[new_from_descr_slot])(
      ndarray_.ptr(), Py_NewRef(head_of(like).dtype), 2, shape.data(), nullptr, nullptr, 0,
      nullptr);
  if (array == nullptr) throw nb::python_error();
  return nb::steal(array);
}

}  // namespace gemmate::python
