#pragma once

#include <cuda.h>

namespace gemmate::dropin {

/// The driver's functions. All copies of the CUDA runtime in a process share its contexts, streams
/// and memory. Each is there, in this form, from CUDA 12.0 on.
struct CudaDriver {
  decltype(&cuCtxGetCurrent) current_context;
  CUresult (*context_id)(CUcontext, unsigned long long*);
  CUresult (*context_device)(CUdevice*);
  decltype(&cuDeviceGetAttribute) device_attribute;
  decltype(&cuDevicePrimaryCtxGetState) primary_state;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary;
  decltype(&cuDevicePrimaryCtxRelease) release_primary;
  decltype(&cuDeviceTotalMem) total_memory;
  decltype(&cuMemAlloc) allocate;
  decltype(&cuMemPoolCreate) create_pool;
  decltype(&cuMemPoolSetAttribute) set_pool_attribute;
  decltype(&cuMemAllocFromPoolAsync) allocate_from_pool;
  decltype(&cuMemFreeAsync) free_to_pool;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;
  CUresult (*capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                           const CUgraphNode**, size_t*);
  decltype(&cuUserObjectCreate) create_user_object;
  decltype(&cuGraphRetainUserObject) retain_user_object;
};

/// Of the driver that the program has loaded. Throws RunError.
CudaDriver find_cuda_driver();

/// Throws RunError.
void check(CUresult status, const char* doing);

}  // namespace gemmate::dropin
