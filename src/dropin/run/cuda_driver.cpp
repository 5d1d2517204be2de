#include "dropin/run/cuda_driver.h"

#include <dlfcn.h>

#include "core/text.h"
#include "gemmate/error.h"

namespace gemmate::dropin {

CudaDriver find_cuda_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw RunError("no cuda driver is installed");
  const auto find = [library]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) throw RunError(concat("the cuda driver is too old: it lacks ", name));
  };
  CudaDriver driver{};
  find(driver.current_context, "cuCtxGetCurrent");
  find(driver.context_id, "cuCtxGetId");
  find(driver.context_device, "cuCtxGetDevice");
  find(driver.device_attribute, "cuDeviceGetAttribute");
  find(driver.primary_state, "cuDevicePrimaryCtxGetState");
  find(driver.retain_primary, "cuDevicePrimaryCtxRetain");
  find(driver.release_primary, "cuDevicePrimaryCtxRelease_v2");
  find(driver.total_memory, "cuDeviceTotalMem_v2");
  find(driver.allocate, "cuMemAlloc_v2");
  find(driver.create_pool, "cuMemPoolCreate");
  find(driver.set_pool_attribute, "cuMemPoolSetAttribute");
  find(driver.allocate_from_pool, "cuMemAllocFromPoolAsync");
  find(driver.free_to_pool, "cuMemFreeAsync");
  find(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  find(driver.capture_info, "cuStreamGetCaptureInfo_v2");
  find(driver.create_user_object, "cuUserObjectCreate");
  find(driver.retain_user_object, "cuGraphRetainUserObject");
  return driver;
}

void check(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  if (status == CUDA_ERROR_OUT_OF_MEMORY)
    throw RunError(concat("cuda failed to ", doing, ": out of memory"));
  throw RunError(concat("cuda failed to ", doing, ", with status ", static_cast<int>(status)));
}

}  // namespace gemmate::dropin
