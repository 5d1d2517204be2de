// cublasLtMatmul, for column-major matrices, with a bias or no epilogue.
#include <array>

#include "dropin/preload/call_sites.h"
#include "dropin/preload/other_cublas.h"

namespace gemmate::dropin {
namespace {

struct Site {
  explicit Site(const void* caller) : cublas("cublasLtMatmul", caller) {}

  template <class Function>
  Function* find(const char* name) const {
    return cublas.gemm.find<Function>(name);
  }
  bool complete() const { return get_option && get_layout && make_options && make_layout; }

  OtherCublas cublas;
#define GEMMATE_FIND(member, name) decltype(&(name)) member = find<decltype(name)>(#name)
  GEMMATE_FIND(get_option, cublasLtMatmulDescGetAttribute);
  GEMMATE_FIND(get_layout, cublasLtMatrixLayoutGetAttribute);
  GEMMATE_FIND(make_options, cublasLtMatmulDescInit_internal);
  GEMMATE_FIND(make_layout, cublasLtMatrixLayoutInit_internal);
};

struct Matrix {
  cublasLtMatrixLayout_t layout;
  cudaDataType_t type{};
  std::int64_t rows = 0, cols = 0, stride = 0, step = 0;
  std::int32_t batch = 1;
};

/// Whether all attributes but those in the mask `known` are as in a new descriptor. That covers the
/// ones that a later cuBLAS adds.
template <class Descriptor, class Attribute>
bool is_otherwise_new(cublasStatus_t (*get)(Descriptor, Attribute, void*, size_t, size_t*),
                      Descriptor given, Descriptor fresh, std::uint64_t known) {
  for (int number = 0; number < 64; ++number) {
    const auto attribute = static_cast<Attribute>(number);
    std::size_t bytes = 0;
    if ((known >> number & 1) != 0 || get(given, attribute, nullptr, 0, &bytes) != 0) continue;
    std::array<std::array<char, 64>, 2> values{};
    if (bytes > values[0].size() || get(given, attribute, values[0].data(), bytes, &bytes) != 0 ||
        get(fresh, attribute, values[1].data(), bytes, &bytes) != 0 || values[0] != values[1]) {
      return false;
    }
  }
  return true;
}

template <class... Attributes>
constexpr std::uint64_t mask_of(Attributes... attributes) {
  return ((std::uint64_t{1} << attributes) | ...);
}

/// Reads a call's descriptors, no further than it takes to refuse it.
class Matmul {
 public:
  Matmul(const Site& site, cublasLtMatmulDesc_t options, const std::array<Matrix, 4>& matrices)
      : site_(site), options_(options), matrices_(matrices) {}

  const Shape& shape() const { return shape_; }

  Refusal read_shape() {
    auto& [a, b, c, d] = matrices_;
    if (site_.cublas.is_internal || site_.cublas.gemm.function == nullptr) {
      return site_.cublas.first_refusal(d.type, shape_);
    }
    read_ = site_.complete() && options_ && a.layout && b.layout && c.layout && d.layout;
    read(CUBLASLT_MATMUL_DESC_TRANSA, a_form_);
    read(a, CUBLASLT_MATRIX_LAYOUT_TYPE, a.type);
    read(a, a_form_ == CUBLAS_OP_N ? CUBLASLT_MATRIX_LAYOUT_COLS : CUBLASLT_MATRIX_LAYOUT_ROWS,
         shape_.k);
    read(d, CUBLASLT_MATRIX_LAYOUT_ROWS, shape_.m);
    read(d, CUBLASLT_MATRIX_LAYOUT_COLS, shape_.n);
    read(d, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, d.batch);
    shape_.batch = d.batch;
    return read_ ? site_.cublas.first_refusal(a.type, shape_) : unreadable;
  }

  Refusal offer(const void* alpha, const void* a_data, const void* b_data, const void* beta,
                const void* c_data, void* d_data, cudaStream_t stream, bool* spoiled) {
    if (const Refusal refusal = read_options()) return refusal;
    if (alpha == nullptr || beta == nullptr) return not_valid;
    auto& [a, b, c, d] = matrices_;
    read_steps(a);
    read_steps(b);
    read_steps(d);
    if (!read_) return unreadable;
    const BlasCall call = {a.type == CUDA_R_64F ? DType::f64 : DType::f32,
                           by_columns,
                           form_of(a_form_),
                           form_of(b_form_),
                           shape_.m,
                           shape_.n,
                           shape_.k,
                           scalar_at(alpha, a.type),
                           a_data,
                           a.stride,
                           b_data,
                           b.stride,
                           scalar_at(beta, a.type),
                           d_data,
                           d.stride};
    adds_c_ = call.beta != 0;
    if (adds_c_ && c_data != d_data) return separate_c;
    return offer_to_gpu(
        {call, stream, bias_, shape_.batch, a.step, b.step, d.step,
         [](const void* self) { return Matmul(*static_cast<const Matmul*>(self)).check_rest(); },
         this, spoiled});
  }

 private:
  static constexpr Refusal unreadable = "its descriptors cannot be read";
  static constexpr Refusal separate_c = "it adds a C that is not its D";

  template <class Value>
  void read(cublasLtMatmulDescAttributes_t attribute, Value& value) {
    std::size_t bytes = 0;
    read_ = read_ && site_.get_option(options_, attribute, &value, sizeof value, &bytes) == 0;
  }
  template <class Value>
  void read(const Matrix& matrix, cublasLtMatrixLayoutAttribute_t attribute, Value& value) {
    std::size_t bytes = 0;
    read_ = read_ && site_.get_layout(matrix.layout, attribute, &value, sizeof value, &bytes) == 0;
  }

  void read_steps(Matrix& matrix) {
    read(matrix, CUBLASLT_MATRIX_LAYOUT_LD, matrix.stride);
    if (shape_.batch > 1) read(matrix, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.step);
  }

  Refusal read_options() {
    const cudaDataType_t type = matrices_[0].type;
    cudaDataType_t scale_type{};
    cublasLtPointerMode_t pointer_mode{};
    cublasLtEpilogue_t epilogue{};
    read(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, compute_);
    read(CUBLASLT_MATMUL_DESC_SCALE_TYPE, scale_type);
    read(CUBLASLT_MATMUL_DESC_POINTER_MODE, pointer_mode);
    read(CUBLASLT_MATMUL_DESC_TRANSB, b_form_);
    read(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    if (epilogue == CUBLASLT_EPILOGUE_BIAS) read(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias_);
    if (!read_) return unreadable;
    if (!is_plain(compute_, type) || scale_type != type) return other_math;
    if (pointer_mode != CUBLASLT_POINTER_MODE_HOST) return scalars_on_device;
    return epilogue == CUBLASLT_EPILOGUE_DEFAULT || bias_ != nullptr ? nullptr : other_options;
  }

  Refusal check_rest() {
    auto& [a, b, c, d] = matrices_;
    const cudaDataType_t type = a.type;
    for (Matrix& matrix : matrices_) {
      read(matrix, CUBLASLT_MATRIX_LAYOUT_TYPE, matrix.type);
      read(matrix, CUBLASLT_MATRIX_LAYOUT_ROWS, matrix.rows);
      read(matrix, CUBLASLT_MATRIX_LAYOUT_COLS, matrix.cols);
      read(matrix, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, matrix.batch);
      if (read_ && matrix.type != type) return other_types;
      if (read_ && (matrix.batch != shape_.batch || !is_ordinary(matrix))) return other_options;
    }
    read_steps(c);
    std::int32_t bias_type = 0;
    read(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, bias_type);
    if (!read_) return unreadable;

    const auto [m, n, k, batch] = shape_;
    const auto has_shape = [](const Matrix& matrix, cublasOperation_t form, auto rows, auto cols) {
      if (form != CUBLAS_OP_N) std::swap(rows, cols);
      return matrix.rows == rows && matrix.cols == cols;
    };
    if (!has_shape(a, a_form_, m, k) || !has_shape(b, b_form_, k, n) ||
        !has_shape(c, CUBLAS_OP_N, m, n)) {
      return not_valid;
    }
    if (adds_c_ && (c.stride != d.stride || c.step != d.step)) return separate_c;
    if (bias_type != -1 && bias_type != type) return other_types;
    return has_ordinary_options(type) ? nullptr : other_options;
  }

  // A later cuBLAS may have larger descriptors than our header's.
  template <class Opaque>
  using Room = std::array<Opaque, 4>;

  bool is_ordinary(const Matrix& matrix) const {
    Room<cublasLtMatrixLayoutOpaque_t> fresh{};
    constexpr std::uint64_t known =
        mask_of(CUBLASLT_MATRIX_LAYOUT_TYPE, CUBLASLT_MATRIX_LAYOUT_ROWS,
                CUBLASLT_MATRIX_LAYOUT_COLS, CUBLASLT_MATRIX_LAYOUT_LD,
                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    return site_.make_layout(fresh.data(), sizeof fresh, matrix.type, 1, 1, 1) == 0 &&
           is_otherwise_new(site_.get_layout, matrix.layout, fresh.data(), known);
  }

  bool has_ordinary_options(cudaDataType_t type) const {
    Room<cublasLtMatmulDescOpaque_t> fresh{};
    constexpr std::uint64_t known = mask_of(
        CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB, CUBLASLT_MATMUL_DESC_EPILOGUE,
        CUBLASLT_MATMUL_DESC_BIAS_POINTER, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
    return site_.make_options(fresh.data(), sizeof fresh, compute_, type) == 0 &&
           is_otherwise_new(site_.get_option, options_, fresh.data(), known);
  }

  const Site& site_;
  cublasLtMatmulDesc_t options_;
  std::array<Matrix, 4> matrices_;
  bool read_ = false;  ///< whether all that was asked for so far could be read
  Shape shape_;
  cublasOperation_t a_form_ = CUBLAS_OP_N;
  cublasOperation_t b_form_ = CUBLAS_OP_N;
  cublasComputeType_t compute_{};
  const void* bias_ = nullptr;
  bool adds_c_ = false;
};

}  // namespace
}  // namespace gemmate::dropin

// Any `algo` must give the same product, so it is no reason to pass a call on.
extern "C" [[gnu::visibility("default")]] cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc, const void* alpha,
    const void* A, cublasLtMatrixLayout_t Adesc, const void* B, cublasLtMatrixLayout_t Bdesc,
    const void* beta, const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
    cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo, void* workspace,
    size_t workspaceSizeInBytes, cudaStream_t stream) {
  using namespace gemmate::dropin;
  static constinit CallSites<Site> sites;
  const void* caller = __builtin_return_address(0);
  const Site site = sites.find_or_add(caller, [&] { return Site(caller); });
  Matmul matmul(site, computeDesc, {{{Adesc}, {Bdesc}, {Cdesc}, {Ddesc}}});
  bool spoiled = false;
  Refusal refusal = lightHandle != nullptr ? matmul.read_shape() : not_valid;
  if (refusal == nullptr) refusal = matmul.offer(alpha, A, B, beta, C, D, stream, &spoiled);
  return site.cublas.finish<decltype(cublasLtMatmul)>(
      matmul.shape(), refusal, spoiled, lightHandle, computeDesc, alpha, A, Adesc, B, Bdesc, beta,
      C, Cdesc, D, Ddesc, algo, workspace, workspaceSizeInBytes, stream);
}
