// A cuBLAS of the version VERSION, which notes each call's arguments and computes nothing. With
// CALLER, this is a library that calls it. With PLUGIN, it stands for run.so, and notes each offer.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <sstream>
#include <string>

#include "dropin/gpu_offer.h"

namespace {
std::string last_note;

template <class... Values>
cublasStatus_t note(Values... values) {
  std::ostringstream text;
  ((text << (long long)values << ' '), ...);
  last_note = text.str();
  return CUBLAS_STATUS_LICENSE_ERROR;  // which tells that the status is ours
}
}  // namespace

extern "C" {
#if defined(CALLER)

int call_cublas() {
  return cublasSgemm_v2(nullptr, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 1, 0, 0, 1, 0, 1, 0, 0, 1);
}

#elif defined(PLUGIN)

bool fails = false;

gemmate::dropin::Refusal gemmate::dropin::gemmate_take_cublas(const GpuOffer& offer) {
  if (offer.last_check != nullptr) {
    if (const Refusal refusal = offer.last_check(offer.subject)) return refusal;
  }
  const BlasCall& call = offer.call;
  note(size_of(call.type), call.a_form - as_stored, call.b_form - as_stored, call.m, call.n, call.k,
       call.alpha, call.a, call.lda, offer.a_step, call.b, call.ldb, offer.b_step, call.beta,
       call.c, call.ldc, offer.c_step, offer.batch, offer.stream, offer.bias);
  *offer.spoiled = fails && call.beta != 0;
  return fails ? "a launch failed" : nullptr;
}

#else

struct cublasContext {
  long stream, pointer_mode, math_mode, multiprocessors;
};

#define GETTER(name, Type, member)                          \
  cublasStatus_t name(cublasHandle_t handle, Type* value) { \
    *value = (Type)handle->member;                          \
    return CUBLAS_STATUS_SUCCESS;                           \
  }
GETTER(cublasGetStream_v2, cudaStream_t, stream)
GETTER(cublasGetPointerMode_v2, cublasPointerMode_t, pointer_mode)
GETTER(cublasGetMathMode, cublasMath_t, math_mode)
GETTER(cublasGetSmCountTarget, int, multiprocessors)

#define LIST(...) __VA_ARGS__
#define GEMM(name, Int, parameters, ...)                                                          \
  cublasStatus_t name(cublasHandle_t h, cublasOperation_t ta, cublasOperation_t tb, Int m, Int n, \
                      Int k, LIST parameters) {                                                   \
    return note(VERSION, h, ta, tb, m, n, k, __VA_ARGS__);                                        \
  }
#define TYPED(letter, suffix, Int, T)                                                            \
  GEMM(cublas##letter##gemm_v2##suffix, Int,                                                     \
       (const T* alpha, const T* a, Int lda, const T* b, Int ldb, const T* beta, T* c, Int ldc), \
       alpha, a, lda, b, ldb, beta, c, ldc)                                                      \
  GEMM(cublas##letter##gemmStridedBatched##suffix, Int,                                          \
       (const T* alpha, const T* a, Int lda, long long sa, const T* b, Int ldb, long long sb,    \
        const T* beta, T* c, Int ldc, long long sc, Int batch),                                  \
       alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, batch)
#define ALL(suffix, Int)                                                                          \
  TYPED(S, suffix, Int, float)                                                                    \
  TYPED(D, suffix, Int, double)                                                                   \
  GEMM(cublasSgemmEx##suffix, Int,                                                                \
       (const float* alpha, In a, Type at, Int lda, In b, Type bt, Int ldb, const float* beta,    \
        void* c, Type ct, Int ldc),                                                               \
       alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc)                                           \
  GEMM(cublasGemmEx##suffix, Int,                                                                 \
       (In alpha, In a, Type at, Int lda, In b, Type bt, Int ldb, In beta, void* c, Type ct,      \
        Int ldc, cublasComputeType_t compute, cublasGemmAlgo_t algo),                             \
       alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc, compute, algo)                            \
  GEMM(cublasGemmStridedBatchedEx##suffix, Int,                                                   \
       (In alpha, In a, Type at, Int lda, long long sa, In b, Type bt, Int ldb, long long sb,     \
        In beta, void* c, Type ct, Int ldc, long long sc, Int batch, cublasComputeType_t compute, \
        cublasGemmAlgo_t algo),                                                                   \
       alpha, a, at, lda, sa, b, bt, ldb, sb, beta, c, ct, ldc, sc, batch, compute, algo)

using In = const void*;
using Type = cudaDataType;
using Layout = cublasLtMatrixLayout_t;
ALL(, int)
ALL(_64, int64_t)

// Its descriptors are the real library's.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t h, cublasLtMatmulDesc_t options, In alpha, In a,
                              Layout al, In b, Layout bl, In beta, In c, Layout cl, void* d,
                              Layout dl, const cublasLtMatmulAlgo_t* algo, void* workspace,
                              size_t bytes, cudaStream_t stream) {
  return note(VERSION, h, options, alpha, a, al, b, bl, beta, c, cl, d, dl, algo, workspace, bytes,
              stream);
}

int call_itself(cublasHandle_t h, const double* one, double* matrix) {
  return 100 + cublasDgemm_v2(h, CUBLAS_OP_N, CUBLAS_OP_N, 999, 999, 999, one, matrix, 999, matrix,
                              999, one, matrix, 999);
}

#endif

#ifndef CALLER
const char* take_note() {
  static std::string taken;
  taken = std::move(last_note);
  last_note.clear();
  return taken.c_str();
}
#endif
}
