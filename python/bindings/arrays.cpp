#include "arrays.h"

#include <algorithm>
#include <array>

#include "gemmate/error.h"

namespace gemmate::python {
namespace {

nb::dlpack::dtype dlpack_type(DType type) {
  using Code = nb::dlpack::dtype_code;
  const Code code = type == DType::u8     ? Code::UInt
                    : type == DType::bf16 ? Code::Bfloat
                                          : Code::Float;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(type)), 1};
}

DType element_type(nb::dlpack::dtype dtype, std::string_view name) {
  constexpr std::array types = {DType::f32, DType::f64, DType::bf16, DType::f16, DType::u8};
  const auto* type = std::find_if(types.begin(), types.end(),
                                  [&](DType candidate) { return dlpack_type(candidate) == dtype; });
  if (type == types.end()) {
    throw InputError(std::string(name) + " must hold float64, float32, bfloat16, float16 or uint8");
  }
  return *type;
}

std::string device_label(int kind, int index, const std::string& name) {
  namespace device = nb::device;
  switch (kind) {
    case device::cpu::value:
    case device::cuda_host::value:
    case device::rocm_host::value:
      return "cpu";
    case device::cuda::value:
    case device::cuda_managed::value:
      return "cuda:" + std::to_string(index);
    case device::rocm::value:
      return "hip:" + std::to_string(index);
    default:
      throw InputError(name + " lies on a device that gemmate cannot use; move it to the CPU");
  }
}

template <class View, class Source>
View make_view(const Source& array, const std::string& name = "arrays") {
  // Callers that write have asked for a writable array.
  return {const_cast<void*>(static_cast<const void*>(array.data())),
          element_type(array.dtype(), name),
          static_cast<std::int64_t>(array.shape(0)),
          static_cast<std::int64_t>(array.shape(1)),
          stride_of(array, 0),
          stride_of(array, 1)};
}

template <class Result, class View>
Result make_array(View view, nb::handle owner) {
  return {view.data,
          {static_cast<std::size_t>(view.rows), static_cast<std::size_t>(view.cols)},
          owner,
          {view.row_stride, view.col_stride},
          dlpack_type(view.type)};
}

/// Importing takes longer than a small product. The GIL guards this, and it is never released.
nb::handle export_function() {
  static constinit PyObject* kept = nullptr;
  if (kept == nullptr) {
    kept = nb::getattr(nb::module_::import_("gemmate.libraries"), "export").release().ptr();
  }
  return kept;
}

}  // namespace

DType type_of(const AnyArray& array, std::string_view name) {
  return element_type(array.dtype(), name);
}

ConstMatrixView view_of(const ConstArray& array) { return make_view<ConstMatrixView>(array); }

MatrixView view_of(const Array& array) { return make_view<MatrixView>(array); }

NumpyArray to_numpy(MatrixView view, nb::handle owner) {
  return make_array<NumpyArray>(view, owner);
}

ConstNumpyArray read_only(ConstMatrixView view) { return make_array<ConstNumpyArray>(view, {}); }

NumpyArray to_numpy(Matrix matrix) {
  auto* held = new Matrix(std::move(matrix));
  const nb::capsule owner(held, [](void* data) noexcept { delete static_cast<Matrix*>(data); });
  return to_numpy(held->view(), owner);
}

ForeignArray::ForeignArray(nb::handle array, const char* name, bool writable) : name_(name) {
  const nb::object exported = export_function()(array, name);
  nb::ndarray<> changeable;
  if (writable ? !nb::try_cast(exported[0], changeable, false)
               : !nb::try_cast(exported[0], array_, false)) {
    throw InputError(name_ + " must be " + (writable ? "a writable" : "an") + " array");
  }
  if (writable) array_ = AnyArray(changeable);
  device_ = device_label(array_.device_type(), array_.device_id(), name);
  stream_ = PyLong_AsVoidPtr(exported[1].ptr());
  if (array_.size() > 0 &&
      reinterpret_cast<std::uintptr_t>(array_.data()) % array_.itemsize() != 0) {
    throw InputError(
        name_ + " is not aligned to the size of its elements; use a copy, from clone() or copy()");
  }
}

MatrixView ForeignArray::matrix() const {
  if (array_.ndim() != 2) {
    throw InputError(name_ + " must have two dimensions, not " + std::to_string(array_.ndim()));
  }
  return make_view<MatrixView>(array_, name_);
}

void* ForeignArray::contiguous() const {
  std::int64_t count = 1;
  for (std::size_t axis = array_.ndim(); axis-- > 0;) {
    if (array_.size() > 0 && array_.shape(axis) > 1 && array_.stride(axis) != count) {
      throw InputError(name_ + " must be contiguous");
    }
    count *= static_cast<std::int64_t>(array_.shape(axis));
  }
  return const_cast<void*>(array_.data());
}

CallerStream caller_stream(std::span<const ForeignArray* const> arrays, nb::handle allocate,
                           std::vector<ForeignArray>& scratch) {
  CallerStream caller;
  if (!arrays.empty()) caller.handle = arrays.front()->stream();
  for (const ForeignArray* array : arrays) {
    if (array->stream() != caller.handle && std::ranges::count(caller.others, array->stream()) == 0)
      caller.others.push_back(array->stream());
  }
  if (!allocate.is_none()) {
    caller.allocate = [allocate, &scratch](std::int64_t bytes) {
      const HeldGil gil;
      return scratch.emplace_back(allocate(bytes), "scratch", true).contiguous();
    };
  }
  return caller;
}

}  // namespace gemmate::python
