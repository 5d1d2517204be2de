#include <atomic>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "backends/gpu/collectives.h"
#include "backends/gpu/fusions/claims.h"
#include "backends/gpu/gemm/gemm.h"
#include "backends/gpu/instruments.h"
#include "backends/gpu/layers/layers.h"
#include "backends/gpu/stream.h"
#include "core/host.h"
#include "device/plugin.h"
#include "gemmate/error.h"

namespace gemmate::gpu {
namespace {

DeviceProperties properties_of(int index) {
  DeviceProperties properties{};
  check(read_properties(properties, index), "describe a device");
  return properties;
}

DeviceInfo info_of(int index, const DeviceProperties& properties) {
  return {backend_name,        index,
          properties.name,     architecture_of(properties),
          uuid_of(properties), static_cast<std::int64_t>(properties.totalGlobalMem)};
}

/// Lets a large GPU stand in for a smaller one.
void hold_shared_memory(GpuTraits& gpu, const DeviceProperties& properties) {
  const char* setting = std::getenv("GEMMATE_GPU_SHARED_KB");
  if (setting == nullptr) return;
  const std::string_view text = setting;
  int kilobytes = 0;
  if (std::from_chars(text.begin(), text.end(), kilobytes).ptr != text.end() || kilobytes < 64) {
    throw InputError(concat("GEMMATE_GPU_SHARED_KB is '", text, "'; use a whole number from 64"));
  }
  if (kilobytes >= gpu.shared_bytes / 1024) return;
  gpu.shared_bytes = kilobytes * 1024;
  gpu.shared_percent =
      100 * gpu.shared_bytes / static_cast<int>(properties.sharedMemPerMultiprocessor);
}

class Selection final : public Interface {
 public:
  explicit Selection(const GpuTraits& gpu) : scope_(gpu) {}

 private:
  DeviceScope scope_;
};

std::atomic<int> openings = 0;

class GpuDevice final : public Device {
 public:
  GpuDevice(int index, const DeviceProperties& properties)
      : info_(info_of(index, properties)),
        gpu_{.index = index,
             .opening = ++openings,
             .multiprocessors = properties.multiProcessorCount,
             .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
             .memory_bytes = static_cast<std::int64_t>(properties.totalGlobalMem)} {
    const DeviceScope scope(gpu_);
    hold_shared_memory(gpu_, properties);
    find_features(gpu_, properties);
    kernels_ = portable_kernels(gpu_);
    for (GemmKernel& kernel : native_kernels(*this, gpu_)) kernels_.push_back(std::move(kernel));
  }

  const DeviceInfo& info() const override { return info_; }

  std::unique_ptr<Interface> select() override { return std::make_unique<Selection>(gpu_); }

  std::int64_t free_memory() override {
    const DeviceScope scope(gpu_);
    std::size_t free = 0;
    std::size_t total = 0;
    check(GEMMATE_GPU(MemGetInfo)(&free, &total), "measure free memory");
    return static_cast<std::int64_t>(free);
  }

  Buffer allocate(std::int64_t bytes) override { return allocate_on(gpu_, bytes); }

  Buffer allocate_pinned(std::int64_t bytes) override {
    const DeviceScope scope(gpu_);
    void* memory = nullptr;
    // Pinned pages cannot be swapped out, so asking for too many would end in the OOM killer.
    const Status status = bytes > 1 << 26 && bytes > available_host_memory()
                              ? out_of_memory
                              : allocate_pinned_bytes(&memory, std::max<std::int64_t>(bytes, 1));
    if (status == out_of_memory) {
      static_cast<void>(GEMMATE_GPU(GetLastError)());
      throw InputError(concat("the host has not enough free memory to pin ",
                              format_bytes(static_cast<double>(bytes)), "; use smaller sizes"));
    }
    check(status, "pin memory");
    return {static_cast<std::byte*>(memory), Destroyer<free_pinned_bytes>{gpu_.index}};
  }

  Buffer pin(std::byte* memory, std::int64_t bytes) override {
    const DeviceScope scope(gpu_);
    if (GEMMATE_GPU(HostRegister)(memory, bytes, GEMMATE_GPU(HostRegisterPortable)) !=
        GEMMATE_GPU(Success)) {
      static_cast<void>(GEMMATE_GPU(GetLastError)());
      return nullptr;
    }
    return {memory, Destroyer<GEMMATE_GPU(HostUnregister)>{gpu_.index}};
  }

  std::unique_ptr<Stream> create_stream() override { return make_stream(gpu_); }
  std::unique_ptr<Stream> borrow_stream(void* handle) override {
    return wrap_stream(gpu_, static_cast<StreamHandle>(handle));
  }
  std::unique_ptr<Event> create_event() override { return make_event(gpu_); }

  const std::vector<GemmKernel>& kernels() const override { return kernels_; }

  std::unique_ptr<KernelPlan> plan_auto(const GemmOp& op) override {
    return make_plan(gpu_, choose_for_any_size(gpu_, op, "auto", choose_auto));
  }

  std::unique_ptr<KernelPlan> plan_layer(const LayerKernel& op) override {
    return make_plan(gpu_, choose_layer(gpu_, op));
  }

  std::unique_ptr<Claim> claim(const Graph& graph, NodeRange range,
                               const PlanSettings& settings) override {
    return claim_nodes(*this, fused_, graph, range, settings);
  }
  bool ones_column_pays(std::int64_t width) const override { return gpu::ones_column_pays(width); }

  std::string collectives_library() override { return collectives_version(); }

  VendorLibrary* vendor_collectives() override {
    if (!collectives_) collectives_ = load_collectives(gpu_);
    return collectives_.get();
  }

  void combine(Stream& stream, const CombineOp& op) override {
    Launcher launcher(gpu_, handle_of(stream), nullptr);
    launch(launcher, op);
  }

 private:
  DeviceInfo info_;
  GpuTraits gpu_;
  std::vector<GemmKernel> kernels_;
  FusedKernels fused_{
      [this](const WholeStepOp& op) { return native_whole_step(gpu_, op); },
      [this](const FusedLossOp& op) { return make_plan(gpu_, choose_fused_loss(gpu_, op)); },
      [this](const FusedOptimizerOp& op) {
        return make_plan(gpu_, choose_fused_optimizer(gpu_, op));
      },
      [this](const PoolFusion& op) { return make_plan(gpu_, choose_pool_fusion(gpu_, op)); }};
  std::unique_ptr<VendorLibrary> collectives_;
};

int driver_version() {
  int version = 0;
  check(GEMMATE_GPU(DriverGetVersion)(&version), "find its driver");
  return version;
}

}  // namespace

class GpuBackend final : public Backend {
 public:
  bool has_driver() override { return driver_version() != 0; }

  std::vector<DeviceInfo> devices() override {
    int count = 0;
    const Status status = GEMMATE_GPU(GetDeviceCount)(&count);
    if (status == GEMMATE_GPU(ErrorNoDevice)) return {};
    check(status, "start");
    std::vector<DeviceInfo> found;
    found.reserve(count);
    for (int index = 0; index < count; ++index) {
      found.push_back(info_of(index, properties_of(index)));
    }
    return found;
  }

  std::string obstacle(const DeviceInfo& info) override { return missing_code(info.architecture); }

  std::string version() override {
    int runtime = 0;
    check(GEMMATE_GPU(RuntimeGetVersion)(&runtime), "find its runtime");
    return concat("runtime ", version_name(runtime), ", driver ", version_name(driver_version()));
  }

  std::unique_ptr<Device> open(int index, int /*threads*/) override {
    return std::make_unique<GpuDevice>(index, properties_of(index));
  }

  Sensors sensors(int index) override { return open_sensors(properties_of(index)); }
  RangeMarker range_marker() override { return find_range_marker(); }
};

}  // namespace gemmate::gpu

GEMMATE_PLUGIN(Backend, gpu::GpuBackend)
