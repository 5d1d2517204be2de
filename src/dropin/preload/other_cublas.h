#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>

#include "dropin/gpu_offer.h"
#include "dropin/preload/libraries.h"
#include "dropin/preload/report.h"

// What cuBLAS's and cuBLASLt's entry points share.
namespace gemmate::dropin {

constexpr Refusal other_types = "it is not in float32 or float64 throughout";
constexpr Refusal other_math = "it asks for other arithmetic, such as TF32";
constexpr Refusal other_options = "it has an option that gemmate lacks";
constexpr Refusal scalars_on_device = "alpha and beta are on the GPU";

/// The library that a call was meant for.
struct OtherCublas {
  OtherCublas(const char* routine, const void* caller);

  /// Counts the call. Unless we took it or spoiled its C, passes it on.
  template <class Function, class... Arguments>
  cublasStatus_t finish(const Shape& shape, Refusal refusal, bool spoiled,
                        Arguments... arguments) const {
    if (!is_internal) count_call(routine, shape, refusal);
    if (refusal == nullptr) return CUBLAS_STATUS_SUCCESS;
    if (spoiled || gemm.function == nullptr) return fail(refusal);
    return reinterpret_cast<Function*>(gemm.function)(arguments...);
  }

  /// Why no call from this place can be taken, or none of this type and size; else null.
  Refusal first_refusal(cudaDataType_t type, const Shape& shape) const;

  const char* routine;
  Definition gemm;
  bool is_internal;  ///< cuBLAS builds its other routines on these
  bool emulates_f32, emulates_f64;

 private:
  cublasStatus_t fail(Refusal why) const;
};

/// Whether it means plain SGEMM or DGEMM, for operands of that type.
constexpr bool is_plain(cublasComputeType_t compute, cudaDataType_t type) {
  return compute == (type == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F);
}

constexpr int form_of(cublasOperation_t operation) {
  if (operation == CUBLAS_OP_N) return as_stored;
  return operation == CUBLAS_OP_T || operation == CUBLAS_OP_C ? transposed : 0;
}

inline double scalar_at(const void* host, cudaDataType_t type) {
  return type == CUDA_R_64F ? *static_cast<const double*>(host) : *static_cast<const float*>(host);
}

/// Checks the arguments, and asks the plug-in.
Refusal offer_to_gpu(const GpuOffer& offer);

}  // namespace gemmate::dropin
