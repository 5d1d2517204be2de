#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <string>
#include <type_traits>
#include <vector>

#include "backends/gpu/runtime.h"
#include "backends/gpu/traits.h"
#include "core/text.h"

namespace gemmate::gpu {

/// The one place where the runtime's statuses are checked. Throws RunError.
void check(Status status, const char* doing);

/// Makes a GPU this thread's device for a scope, and then puts the caller's back. Every call of
/// the runtime needs one, or it would start the first GPU on a thread that has none.
class DeviceScope {
 public:
  explicit DeviceScope(const GpuTraits& gpu);
  /// For destructors, which can do nothing about a failure.
  DeviceScope(int index, std::nothrow_t);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CurrentDevice previous_ = current_device();
};

/// A function of a library that was opened with dlopen, or null.
void* find_function(const std::string& library, const char* name);

/// Owns a handle of the runtime, which `destroy` releases.
template <auto destroy>
struct Destroyer {
  int index;  ///< of the GPU

  void operator()(auto* handle) const {
    const DeviceScope scope(index, std::nothrow);
    static_cast<void>(destroy(handle));
  }
};
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<destroy>>;

struct Grid {
  std::int64_t blocks = 1;
  int threads = 256;
  int shared_bytes = 0;
  int cluster = 1;
};

/// Starts kernels on a stream, and deals out a workspace to them. A plan is run once without a
/// stream, as a rehearsal, to learn its workspace and load its kernels, or to describe itself.
class Launcher {
 public:
  Launcher(const GpuTraits& gpu, StreamHandle stream, std::byte* workspace);
  explicit Launcher(const GpuTraits& gpu, std::vector<std::string>* notes = nullptr);

  const GpuTraits& gpu() const { return gpu_; }
  StreamHandle stream() const { return stream_; }
  bool rehearsal() const { return rehearsal_; }

  /// The next piece of the workspace, aligned to 256 bytes.
  void* take(std::int64_t bytes);
  /// Lets later kernels have the pieces that `use` takes.
  void lend_workspace(const auto& use) {
    const std::int64_t before = taken_;
    use();
    taken_ = before;
  }
  std::int64_t workspace_bytes() const { return most_taken_; }

  /// Adds to the plan's description, if that is asked for. Text takes longer than a launch.
  void note(const auto&... parts) {
    if (notes_ != nullptr) notes_->push_back(concat(parts...));
  }

  template <class Arguments>
  void launch(void (*kernel)(Arguments), const Grid& grid,
              std::type_identity_t<Arguments> arguments) {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, &arguments);
  }

 private:
  void launch_untyped(const void* kernel, const Grid& grid, void* arguments);

  const GpuTraits& gpu_;
  DeviceScope scope_{gpu_};
  StreamHandle stream_ = nullptr;  ///< null is also a caller's default stream
  bool rehearsal_ = false;
  std::uintptr_t workspace_ = 256;
  std::int64_t taken_ = 0;
  std::int64_t most_taken_ = 0;
  std::vector<std::string>* notes_ = nullptr;
};

}  // namespace gemmate::gpu
