// Finds the dispatcher of the calling thread's GPU.
#include "core/process.h"
#include "dropin/run/cuda_context.h"
#include "dropin/run/failure.h"

namespace gemmate::dropin {
namespace {

/// By the context's id, which unlike its handle is new after cudaDeviceReset.
GpuDispatcher* dispatcher_of(const CudaDriver& driver, unsigned long long id) {
  using Dispatchers = std::map<unsigned long long, std::unique_ptr<GpuDispatcher>>;
  auto& [mutex, dispatchers] = per_process([] { return std::pair<std::mutex, Dispatchers>(); });
  const std::lock_guard lock(mutex);
  if (!dispatchers.contains(id)) {
    std::unique_ptr<GpuContext> context = current_cuda_context(driver);
    dispatchers[id] = context ? std::make_unique<GpuDispatcher>(std::move(context)) : nullptr;
  }
  return dispatchers[id].get();
}

}  // namespace

Refusal gemmate_take_cublas(const GpuOffer& offer) {
  try {
    const CudaDriver& driver = per_process([] { return find_cuda_driver(); });
    CUcontext context = nullptr;
    unsigned long long id = 0;
    if (driver.current_context(&context) != CUDA_SUCCESS || context == nullptr ||
        driver.context_id(context, &id) != CUDA_SUCCESS) {
      return "its thread had not used the GPU yet";
    }
    GpuDispatcher* dispatcher = dispatcher_of(driver, id);
    return dispatcher != nullptr ? dispatcher->take(offer) : "its context is not the primary one";
  } catch (const std::exception& error) {
    return refusal_for(error);
  }
}

}  // namespace gemmate::dropin
