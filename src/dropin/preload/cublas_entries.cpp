// cuBLAS's real GEMMs: the plain, Ex and strided-batched forms, with either width of integer.
#include "dropin/preload/call_sites.h"
#include "dropin/preload/other_cublas.h"

namespace gemmate::dropin {
namespace {

/// Every form's arguments, as cublasGemmStridedBatchedEx_64 has them.
struct Arguments {
  cublasHandle_t handle;
  cublasOperation_t a_form, b_form;
  std::int64_t m, n, k;
  const void* alpha;
  const void* a;
  cudaDataType_t a_type;
  std::int64_t lda, a_step;
  const void* b;
  cudaDataType_t b_type;
  std::int64_t ldb, b_step;
  const void* beta;
  void* c;
  cudaDataType_t c_type;
  std::int64_t ldc, c_step, batch;
  cublasComputeType_t compute;
  cublasGemmAlgo_t algorithm = CUBLAS_GEMM_DEFAULT;
};

struct Site {
  Site(const char* routine, const void* caller) : cublas(routine, caller) {}

  template <class Value>
  using Getter = cublasStatus_t(cublasHandle_t, Value*);

  OtherCublas cublas;
  Getter<cudaStream_t>* stream = cublas.gemm.find<Getter<cudaStream_t>>("cublasGetStream_v2");
  Getter<cublasPointerMode_t>* pointer_mode =
      cublas.gemm.find<Getter<cublasPointerMode_t>>("cublasGetPointerMode_v2");
  Getter<cublasMath_t>* math_mode = cublas.gemm.find<Getter<cublasMath_t>>("cublasGetMathMode");
  Getter<int>* multiprocessors = cublas.gemm.find<Getter<int>>("cublasGetSmCountTarget");
};

bool is_plain(cublasMath_t mode, cudaDataType_t type) {
  const int kind = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
  return kind == CUBLAS_DEFAULT_MATH || (type == CUDA_R_64F && kind == CUBLAS_TF32_TENSOR_OP_MATH);
}

Refusal offer(const Site& site, const Arguments& given, bool* spoiled) {
  const cudaDataType_t type = given.c_type;
  if (given.a_type != type || given.b_type != type) return other_types;
  if (const Refusal refusal = site.cublas.first_refusal(type, {given.m, given.n, given.k})) {
    return refusal;
  }
  if (!dropin::is_plain(given.compute, type)) return other_math;
  // CuPy asks for the second, which has meant the same as the first since Ampere.
  if (given.algorithm != CUBLAS_GEMM_DEFAULT && given.algorithm != CUBLAS_GEMM_DEFAULT_TENSOR_OP) {
    return other_options;
  }

  cudaStream_t stream = nullptr;
  cublasPointerMode_t pointer_mode{};
  cublasMath_t math_mode{};
  int multiprocessors = 0;
  const auto get = [&](auto* getter, auto& value) {
    return getter != nullptr && getter(given.handle, &value) == CUBLAS_STATUS_SUCCESS;
  };
  if (given.handle == nullptr || !get(site.math_mode, math_mode) ||
      !get(site.pointer_mode, pointer_mode) || !get(site.multiprocessors, multiprocessors) ||
      !get(site.stream, stream)) {
    return "its handle cannot be read";
  }
  if (!is_plain(math_mode, type)) return other_math;
  if (pointer_mode != CUBLAS_POINTER_MODE_HOST) return scalars_on_device;
  if (multiprocessors != 0) return other_options;
  if (given.alpha == nullptr || given.beta == nullptr) return not_valid;

  const BlasCall call = {type == CUDA_R_64F ? DType::f64 : DType::f32,
                         by_columns,
                         form_of(given.a_form),
                         form_of(given.b_form),
                         given.m,
                         given.n,
                         given.k,
                         scalar_at(given.alpha, type),
                         given.a,
                         given.lda,
                         given.b,
                         given.ldb,
                         scalar_at(given.beta, type),
                         given.c,
                         given.ldc};
  return offer_to_gpu({.call = call,
                       .stream = stream,
                       .batch = given.batch,
                       .a_step = given.a_step,
                       .b_step = given.b_step,
                       .c_step = given.c_step,
                       .spoiled = spoiled});
}

template <class... Given>
cublasStatus_t serve(CallSites<Site>& sites, const char* routine, const void* caller,
                     const Arguments& all, Given... given) {
  const Site site = sites.find_or_add(caller, [&] { return Site(routine, caller); });
  bool spoiled = false;
  const Refusal refusal = offer(site, all, &spoiled);
  return site.cublas.finish<cublasStatus_t(Given...)>({all.m, all.n, all.k, all.batch}, refusal,
                                                      spoiled, given...);
}

}  // namespace
}  // namespace gemmate::dropin

// The compiler checks each definition against NVIDIA's declaration. `all` are the Arguments, and
// the rest are the function's own.
#define GEMMATE_UNWRAP(...) __VA_ARGS__
#define GEMMATE_ENTRY(name, Int, parameters, all, ...)                                             \
  extern "C" [[gnu::visibility("default")]] cublasStatus_t name(                                   \
      cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, Int m, Int n,     \
      Int k, GEMMATE_UNWRAP parameters) {                                                          \
    using namespace gemmate::dropin;                                                               \
    static constinit CallSites<Site> sites;                                                        \
    return serve(sites, #name, __builtin_return_address(0),                                        \
                 {handle, transa, transb, m, n, k, GEMMATE_UNWRAP all}, handle, transa, transb, m, \
                 n, k, __VA_ARGS__);                                                               \
  }

#define GEMMATE_TYPED(letter, suffix, Int, Real, type, compute)                                   \
  GEMMATE_ENTRY(cublas##letter##gemm_v2##suffix, Int,                                             \
                (const Real* alpha, const Real* A, Int lda, const Real* B, Int ldb,               \
                 const Real* beta, Real* C, Int ldc),                                             \
                (alpha, A, type, lda, 0, B, type, ldb, 0, beta, C, type, ldc, 0, 1, compute),     \
                alpha, A, lda, B, ldb, beta, C, ldc)                                              \
  GEMMATE_ENTRY(                                                                                  \
      cublas##letter##gemmStridedBatched##suffix, Int,                                            \
      (const Real* alpha, const Real* A, Int lda, long long strideA, const Real* B, Int ldb,      \
       long long strideB, const Real* beta, Real* C, Int ldc, long long strideC, Int batchCount), \
      (alpha, A, type, lda, strideA, B, type, ldb, strideB, beta, C, type, ldc, strideC,          \
       batchCount, compute),                                                                      \
      alpha, A, lda, strideA, B, ldb, strideB, beta, C, ldc, strideC, batchCount)

#define GEMMATE_CUBLAS(suffix, Int)                                                                \
  GEMMATE_TYPED(S, suffix, Int, float, CUDA_R_32F, CUBLAS_COMPUTE_32F)                             \
  GEMMATE_TYPED(D, suffix, Int, double, CUDA_R_64F, CUBLAS_COMPUTE_64F)                            \
  GEMMATE_ENTRY(                                                                                   \
      cublasSgemmEx##suffix, Int,                                                                  \
      (const float* alpha, const void* A, cudaDataType Atype, Int lda, const void* B,              \
       cudaDataType Btype, Int ldb, const float* beta, void* C, cudaDataType Ctype, Int ldc),      \
      (alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, CUBLAS_COMPUTE_32F),  \
      alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc)                                    \
  GEMMATE_ENTRY(                                                                                   \
      cublasGemmEx##suffix, Int,                                                                   \
      (const void* alpha, const void* A, cudaDataType Atype, Int lda, const void* B,               \
       cudaDataType Btype, Int ldb, const void* beta, void* C, cudaDataType Ctype, Int ldc,        \
       cublasComputeType_t computeType, cublasGemmAlgo_t algo),                                    \
      (alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, computeType, algo),   \
      alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc, computeType, algo)                 \
  GEMMATE_ENTRY(cublasGemmStridedBatchedEx##suffix, Int,                                           \
                (const void* alpha, const void* A, cudaDataType Atype, Int lda, long long strideA, \
                 const void* B, cudaDataType Btype, Int ldb, long long strideB, const void* beta,  \
                 void* C, cudaDataType Ctype, Int ldc, long long strideC, Int batchCount,          \
                 cublasComputeType_t computeType, cublasGemmAlgo_t algo),                          \
                (alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype, ldc,       \
                 strideC, batchCount, computeType, algo),                                          \
                alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype, ldc,        \
                strideC, batchCount, computeType, algo)

GEMMATE_CUBLAS(, int)
GEMMATE_CUBLAS(_64, int64_t)
