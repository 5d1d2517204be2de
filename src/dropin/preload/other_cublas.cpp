#include "dropin/preload/other_cublas.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace gemmate::dropin {
namespace {

// Multiply-adds that the slowest GPUs make in less time than our launches take.
constexpr double least_f32 = 0x1p28;
constexpr double least_f64 = 0x1p23;

bool is_on(const char* variable) {
  const char* setting = std::getenv(variable);
  return setting != nullptr && std::strcmp(setting, "1") == 0;
}

}  // namespace

OtherCublas::OtherCublas(const char* routine, const void* caller)
    : routine(routine),
      gemm(versioned_definition(routine, caller)),
      is_internal(lies_in(caller, "libcublas")),
      emulates_f32(is_on("CUBLAS_EMULATE_SINGLE_PRECISION") || is_on("NVIDIA_TF32_OVERRIDE")),
      emulates_f64(is_on("CUBLAS_EMULATE_DOUBLE_PRECISION")) {}

Refusal OtherCublas::first_refusal(cudaDataType_t type, const Shape& shape) const {
  if (gemm.function == nullptr) return "cuBLAS is not loaded";
  if (is_internal) return "cuBLAS made the call itself";
  if (type != CUDA_R_32F && type != CUDA_R_64F) return other_types;
  const double multiply_adds =
      static_cast<double>(shape.m) * static_cast<double>(shape.n) * static_cast<double>(shape.k);
  if (multiply_adds < (type == CUDA_R_64F ? least_f64 : least_f32)) return too_small;
  return (type == CUDA_R_64F ? emulates_f64 : emulates_f32) ? other_math : nullptr;
}

cublasStatus_t OtherCublas::fail(Refusal why) const {
  std::fprintf(stderr, "gemmate: %s failed: %s\n", routine, why);
  return gemm.function != nullptr ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_NOT_INITIALIZED;
}

Refusal offer_to_gpu(const GpuOffer& offer) {
  const BlasCall& call = offer.call;
  const auto is_element = [&](const void* data) {
    return data != nullptr && reinterpret_cast<std::uintptr_t>(data) % size_of(call.type) == 0;
  };
  if (call.bad_argument() != 0 || offer.batch < 0 || !is_element(call.a) || !is_element(call.b) ||
      !is_element(call.c) || (offer.bias != nullptr && !is_element(offer.bias))) {
    return not_valid;
  }
  return make_offer("gemmate_take_cublas", offer);
}

}  // namespace gemmate::dropin
