// Who gets which workspace, with a stand-in for the driver.
#include <gtest/gtest.h>

#include "dropin/run/cuda_context.h"
#include "gemmate/error.h"

namespace gemmate::dropin {
namespace {

constexpr std::int64_t megabyte = 1 << 20;

/// A stream's handle is the address of one of these, as is that of the graph that it captures.
struct FakeStream {
  cuuint64_t capture = 0;
  std::vector<std::function<void()>> kept;  ///< by the graph

  void destroy_graph() {
    for (const auto& release : std::exchange(kept, {})) release();
  }
};

struct FakeGpu {
  bool primary = true, full = false;
  int ordinal = 0, allocations = 0, pools = 0, out_of_pool = 0;
  std::function<void()> user_object;
} gpu;

CUresult allocate(CUdeviceptr* address, size_t) {
  *address = CUdeviceptr{1024} * ++gpu.allocations;
  return gpu.full ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

template <class T>
CUresult give(T* out, std::type_identity_t<T> value) {
  *out = value;
  return CUDA_SUCCESS;
}

/// An H100 with 1 GB.
const CudaDriver driver = {
    .current_context = [](CUcontext* context) { return give(context, nullptr); },
    .context_device = [](CUdevice* device) { return give(device, gpu.ordinal); },
    .device_attribute =
        [](int* value, CUdevice_attribute which, CUdevice) {
          return give(value,
                      std::map<int, int>{
                          {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
                          {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
                          {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1980000},
                          {CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO, 2}}[which]);
        },
    .primary_state = [](CUdevice, unsigned*, int* active) { return give(active, gpu.primary); },
    .retain_primary = [](CUcontext* context, CUdevice) { return give(context, nullptr); },
    .release_primary = [](CUdevice) { return CUDA_SUCCESS; },
    .total_memory = [](size_t* bytes, CUdevice) { return give(bytes, 1024 * megabyte); },
    .allocate = allocate,
    .create_pool =
        [](CUmemoryPool* pool, const CUmemPoolProps*) {
          if (gpu.full) return CUDA_ERROR_OUT_OF_MEMORY;
          ++gpu.pools;
          return give(pool, reinterpret_cast<CUmemoryPool>(&gpu));
        },
    .set_pool_attribute = [](CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; },
    .allocate_from_pool =
        [](CUdeviceptr* address, size_t bytes, CUmemoryPool, CUstream) {
          gpu.out_of_pool += !gpu.full;
          return allocate(address, bytes);
        },
    .free_to_pool = [](CUdeviceptr,
                       CUstream) { return give(&gpu.out_of_pool, gpu.out_of_pool - 1); },
    .exchange_capture_mode = [](CUstreamCaptureMode*) { return CUDA_SUCCESS; },
    .capture_info =
        [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
           const CUgraphNode**, size_t*) {
          *id = reinterpret_cast<FakeStream*>(stream)->capture;
          *graph = reinterpret_cast<CUgraph>(stream);
          return give(status,
                      *id != 0 ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
        },
    .create_user_object = [](CUuserObject*, void* data, CUhostFn destroy, unsigned,
                             unsigned) { return give(&gpu.user_object, [=] { destroy(data); }); },
    .retain_user_object =
        [](CUgraph graph, CUuserObject, unsigned, unsigned) {
          reinterpret_cast<FakeStream*>(graph)->kept.push_back(gpu.user_object);
          return CUDA_SUCCESS;
        }};

class CudaWorkspace : public testing::Test {
 protected:
  CudaWorkspace() {
    gpu = {};
    context = current_cuda_context(driver);
  }
  std::byte* address(FakeStream& stream, std::int64_t megabytes) {
    return context->workspace(&stream, megabytes * megabyte).get();
  }

  std::unique_ptr<GpuContext> context;
};

TEST_F(CudaWorkspace, OnlyThePrimaryContextIsServed) {
  EXPECT_NEAR(2e-12 * context->native_rate(Precision::f32), 52, 3);
  gpu.primary = false;
  EXPECT_EQ(current_cuda_context(driver), nullptr);
}

TEST_F(CudaWorkspace, OpeningNamesAShortageAndMakesOnePool) {
  gpu = {.full = true, .ordinal = 9999};  // which no machine has
  context = current_cuda_context(driver);
  try {
    context->open();
    ADD_FAILURE();
  } catch (const RunError& error) {
    EXPECT_STREQ(error.what(), "cuda failed to create a memory pool: out of memory");
  }
  gpu.full = false;
  for (int attempt = 0; attempt < 2; ++attempt) EXPECT_THROW(context->open(), InputError);
  EXPECT_EQ(gpu.pools, 1);
}

TEST_F(CudaWorkspace, OutsideACaptureItGoesBackToThePool) {
  FakeStream stream;
  EXPECT_FALSE(context->is_capturing(&stream));
  Buffer workspace = context->workspace(&stream, megabyte);
  EXPECT_EQ(gpu.out_of_pool, 1);
  workspace.reset();
  EXPECT_EQ(address(stream, 300), nullptr);
  gpu.full = true;
  EXPECT_EQ(address(stream, 2), nullptr);
  gpu.full = false;
  EXPECT_NE(address(stream, 1), nullptr);
  EXPECT_EQ(gpu.out_of_pool, 0);
}

TEST_F(CudaWorkspace, EachStreamOfEachLivingGraphHasItsOwn) {
  FakeStream stream{1};
  FakeStream branch{1};
  EXPECT_TRUE(context->is_capturing(&stream));
  std::byte* const first = address(stream, 10);
  EXPECT_EQ(address(stream, 20), first);
  std::byte* const beside = address(branch, 10);
  stream.capture = 2;
  std::byte* const later = address(stream, 10);
  EXPECT_TRUE(first && beside && later && first != beside && first != later && beside != later);
  EXPECT_EQ(address(stream, 33), nullptr);  // An eighth of the memory is used up.

  stream.destroy_graph();
  stream.capture = 3;
  EXPECT_EQ(address(stream, 10), first);
  EXPECT_EQ(stream.kept.size(), 1);
  EXPECT_EQ(gpu.allocations, 3);
}

}  // namespace
}  // namespace gemmate::dropin
