#pragma once

#include <memory>

#include "dropin/run/cuda_driver.h"
#include "dropin/run/gpu_dispatcher.h"

namespace gemmate::dropin {

/// Of the thread's current context. Null unless that is its GPU's primary one, which our kernels
/// run in. The result must never be destroyed while a graph that it has served lives.
std::unique_ptr<GpuContext> current_cuda_context(const CudaDriver& driver);

}  // namespace gemmate::dropin
