#include "dropin/run/cuda_context.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <list>
#include <thread>

#include "core/clock.h"
#include "core/numbers.h"
#include "core/text.h"
#include "device/registry.h"
#include "gemmate/error.h"

namespace gemmate::dropin {
namespace {

// The program has not budgeted for us. These are parts of the GPU's memory.
constexpr int most_for_a_product = 4;
constexpr int most_for_all_graphs = 8;
// An allocation that fails is slow, so it is not tried again at once.
constexpr double retry_after_s = 1;

std::byte* as_pointer(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address); }

class RelaxedCapture final : public Interface {
 public:
  explicit RelaxedCapture(const CudaDriver& driver) : driver_(driver) {
    check(driver_.exchange_capture_mode(&mode_), "relax a capture");
  }
  ~RelaxedCapture() override { driver_.exchange_capture_mode(&mode_); }

 private:
  const CudaDriver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

class CudaContext final : public GpuContext {
 public:
  CudaContext(const CudaDriver& driver, CUdevice device) : driver_(driver), device_(device) {
    check(driver_.total_memory(&total_bytes_, device_), "describe a device");
    const int architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                             attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    const int lanes = architecture >= 70 && architecture <= 80 ? 64 : 128;
    // On an H100, cuBLAS reaches just under this share of the peak.
    f32_rate_ = 0.8 * lanes * attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) * 1e3 *
                attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
    // Tensor cores double what this ratio says.
    const int ratio = attribute(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO);
    f64_rate_ = f32_rate_ / std::max(1, ratio / 2);
  }

  double native_rate(Precision precision) const override {
    return precision == Precision::f64 ? f64_rate_ : f32_rate_;
  }

  std::unique_ptr<Interface> permit_during_capture() override {
    return std::make_unique<RelaxedCapture>(driver_);
  }

  bool is_capturing(void* stream) override {
    return capture_of(static_cast<CUstream>(stream)).graph != nullptr;
  }

  std::unique_ptr<Device> open() override {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device_;
    if (pool_ == nullptr) check(driver_.create_pool(&pool_, &properties), "create a memory pool");
    // By default a pool is emptied whenever the program waits for the GPU.
    cuuint64_t kept = total_bytes_ / most_for_a_product;
    check(driver_.set_pool_attribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept),
          "create a memory pool");
    return open_device(concat("cuda:", device_), 1);
  }

  Buffer workspace(void* handle, std::int64_t bytes) override {
    const auto stream = static_cast<CUstream>(handle);
    const Capture capture = capture_of(stream);
    return capture.graph != nullptr ? kept_by_graph(capture, stream, bytes) : pooled(stream, bytes);
  }

 private:
  struct Capture {
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
  };

  /// Memory that belongs to one stream's part of one graph, until the graph and its copies end.
  struct Block {
    CUdeviceptr address = 0;
    std::int64_t bytes = 0;
    cuuint64_t capture = 0;
    CUstream stream = nullptr;
    std::thread::id thread;  ///< CU_STREAM_PER_THREAD is another stream on each
    std::atomic<bool> in_use = false;
  };

  int attribute(CUdevice_attribute which) const {
    int value = 0;
    check(driver_.device_attribute(&value, which, device_), "describe a device");
    return value;
  }

  Capture capture_of(CUstream stream) const {
    Capture capture;
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    check(driver_.capture_info(stream, &status, &capture.id, &capture.graph, nullptr, nullptr),
          "examine a stream");
    if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) throw RunError("its capture has failed");
    return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? capture : Capture{};
  }

  /// The pool orders its memory between streams, so threads and streams need nothing of their own.
  Buffer pooled(CUstream stream, std::int64_t bytes) {
    if (bytes > static_cast<std::int64_t>(total_bytes_ / most_for_a_product)) return nullptr;
    if (bytes >= failed_bytes_ && now_seconds() < failed_at_ + retry_after_s) return nullptr;
    CUdeviceptr address = 0;
    if (driver_.allocate_from_pool(&address, bytes, pool_, stream) != CUDA_SUCCESS) {
      failed_bytes_ = bytes;
      failed_at_ = now_seconds();
      return nullptr;
    }
    return {as_pointer(address), [this, stream](std::byte* memory) {
              driver_.free_to_pool(reinterpret_cast<CUdeviceptr>(memory), stream);
            }};
  }

  /// The pool would put nodes that allocate into the program's graph, which could then not be
  /// cloned or nested, and could run out of memory when it is launched.
  Buffer kept_by_graph(const Capture& capture, CUstream stream, std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto thread = std::this_thread::get_id();
    const auto own = std::ranges::find_if(blocks_, [&](const Block& block) {
      return block.in_use && block.capture == capture.id && block.stream == stream &&
             block.thread == thread && block.bytes >= bytes;
    });
    if (own != blocks_.end()) return {as_pointer(own->address), [](std::byte*) {}};

    Block* block = unused_block(bytes);
    if (block == nullptr) return nullptr;
    // This may not call CUDA, so the block waits for a later graph.
    const auto release = [](void* released) { static_cast<Block*>(released)->in_use = false; };
    CUuserObject owner = nullptr;
    check(driver_.create_user_object(&owner, block, release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "give memory to a graph");
    block->in_use = true;
    check(driver_.retain_user_object(capture.graph, owner, 1, CU_GRAPH_USER_OBJECT_MOVE),
          "give memory to a graph");
    block->capture = capture.id;
    block->stream = stream;
    block->thread = thread;
    return {as_pointer(block->address), [](std::byte*) {}};
  }

  Block* unused_block(std::int64_t bytes) {
    std::int64_t held = 0;
    for (Block& block : blocks_) {
      if (!block.in_use && block.bytes >= bytes) return &block;
      held += block.bytes;
    }
    bytes = round_up(bytes, 32 << 20);
    CUdeviceptr address = 0;
    if (held + bytes > static_cast<std::int64_t>(total_bytes_ / most_for_all_graphs) ||
        driver_.allocate(&address, bytes) != CUDA_SUCCESS) {
      return nullptr;
    }
    Block& block = blocks_.emplace_back();
    block.address = address;
    block.bytes = bytes;
    return &block;
  }

  CudaDriver driver_;
  CUdevice device_;
  std::size_t total_bytes_ = 0;
  double f32_rate_ = 0;
  double f64_rate_ = 0;
  CUmemoryPool pool_ = nullptr;
  std::atomic<std::int64_t> failed_bytes_ = std::numeric_limits<std::int64_t>::max();
  std::atomic<double> failed_at_ = 0;
  std::mutex mutex_;
  std::list<Block> blocks_;
};

bool is_primary(const CudaDriver& driver, CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  check(driver.primary_state(device, &flags, &active), "examine a context");
  if (active == 0) return false;
  CUcontext current = nullptr;
  CUcontext primary = nullptr;
  check(driver.current_context(&current), "examine a context");
  check(driver.retain_primary(&primary, device), "examine a context");
  check(driver.release_primary(device), "examine a context");
  return current == primary;
}

}  // namespace

std::unique_ptr<GpuContext> current_cuda_context(const CudaDriver& driver) {
  const RelaxedCapture relaxed(driver);
  CUdevice device = 0;
  check(driver.context_device(&device), "examine a context");
  return is_primary(driver, device) ? std::make_unique<CudaContext>(driver, device) : nullptr;
}

}  // namespace gemmate::dropin
