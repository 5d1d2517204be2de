#include "backends/gpu/launcher.h"

#include <dlfcn.h>

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>

#include "core/numbers.h"
#include "core/process.h"
#include "gemmate/error.h"

namespace gemmate::gpu {
namespace {

// The limit belongs to the kernel, so lowering it would break an earlier plan that needs more.
void set_shared_memory(const GpuTraits& gpu, const void* kernel, int bytes) {
  struct Setting {
    int limit = 0;
    int opening = -1;
  };
  auto& [mutex, settings] = per_process(
      [] { return std::pair<std::mutex, std::map<std::pair<int, const void*>, Setting>>(); });
  const std::lock_guard lock(mutex);
  Setting& setting = settings[{gpu.index, kernel}];
  if (setting.opening == gpu.opening && bytes <= setting.limit) return;
  const int limit = std::max(setting.limit, bytes);
  check(GEMMATE_GPU(FuncSetAttribute)(kernel, GEMMATE_GPU(FuncAttributeMaxDynamicSharedMemorySize),
                                      limit),
        "load a kernel");
  check(GEMMATE_GPU(FuncSetAttribute)(
            kernel, GEMMATE_GPU(FuncAttributePreferredSharedMemoryCarveout), gpu.shared_percent),
        "load a kernel");
  setting = {limit, gpu.opening};
}

}  // namespace

void check(Status status, const char* doing) {
  if (status == GEMMATE_GPU(Success)) return;
  static_cast<void>(GEMMATE_GPU(GetLastError)());
  throw RunError(
      concat(backend_name, " failed to ", doing, ": ", GEMMATE_GPU(GetErrorString)(status)));
}

DeviceScope::DeviceScope(const GpuTraits& gpu) {
  check(GEMMATE_GPU(SetDevice)(gpu.index), "select a device");
}

DeviceScope::DeviceScope(int index, std::nothrow_t) {
  static_cast<void>(GEMMATE_GPU(SetDevice)(index));
}

DeviceScope::~DeviceScope() {
  if (current_device() != previous_) restore_device(previous_);
}

void* find_function(const std::string& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  return handle != nullptr ? dlsym(handle, name) : nullptr;
}

Launcher::Launcher(const GpuTraits& gpu, StreamHandle stream, std::byte* workspace)
    : gpu_(gpu), stream_(stream), workspace_(reinterpret_cast<std::uintptr_t>(workspace)) {}

Launcher::Launcher(const GpuTraits& gpu, std::vector<std::string>* notes)
    : gpu_(gpu), rehearsal_(true), notes_(notes) {}

void* Launcher::take(std::int64_t bytes) {
  const std::uintptr_t address = workspace_ + taken_;
  taken_ += round_up(bytes, 256);
  most_taken_ = std::max(most_taken_, taken_);
  // A rehearsal has addresses but no memory.
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void Launcher::launch_untyped(const void* kernel, const Grid& grid, void* arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max() || grid.shared_bytes > gpu_.shared_bytes) {
    throw InputError(concat("this GPU cannot run ", grid.blocks, " blocks with ",
                            format_bytes(grid.shared_bytes), " of shared memory"));
  }
  if (rehearsal()) return set_shared_memory(gpu_, kernel, grid.shared_bytes);
  check(launch_kernel(kernel, dim3(grid.blocks), dim3(grid.threads), grid.shared_bytes,
                      grid.cluster, gpu_.early_launch, stream_, &arguments),
        "launch a kernel");
}

}  // namespace gemmate::gpu
