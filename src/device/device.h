#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/span.h"
#include "device/sensors.h"
#include "device/stream.h"
#include "gemmate/devices.h"
#include "ops/layer_kernels.h"

namespace gemmate {

/// Owns uninitialised memory aligned to 256 bytes. It must not outlive its device.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// One kernel's way of computing one GemmOp, or a claim's nodes, pointers included.
class KernelPlan : public Interface {
 public:
  /// The name of the table entry that will run.
  virtual std::string kernel() const = 0;
  /// For an emulation, the entry that runs if it declines the operands. Else empty.
  virtual std::string fallback_kernel() const { return {}; }
  /// Tiles, splits and repacking, for people.
  virtual std::string describe() const { return kernel(); }
  virtual std::int64_t workspace_bytes() const { return 0; }
  /// How many times as fast as SGEMM or DGEMM on this device the plan is predicted to be.
  virtual double gain_over_native() const { return 1; }
  /// If `auto` chose to emulate the precision, the plan that needs no room for that. Else null.
  virtual std::unique_ptr<KernelPlan> without_emulation() const { return nullptr; }
  /// After `enqueue`: whether an emulation of f64 found the operands unfit. It may wait for that.
  virtual bool declined(Stream& /*stream*/, const std::byte* /*workspace*/) const { return false; }
  /// `workspace` is aligned to 256 bytes and holds anything; plans on one stream may share it.
  virtual void enqueue(Stream& stream, std::byte* workspace) const = 0;
};

/// An entry in a device's table of GEMMs. It takes every valid GemmOp in its precisions, repacking
/// into the workspace what it cannot read in place.
struct GemmKernel {
  std::string name;
  std::vector<Precision> precisions;
  std::function<std::unique_ptr<KernelPlan>(const GemmOp&)> plan;
  bool vendor = false;  ///< someone else's library; `plan` throws InputError if it is absent
};

/// A GEMM that gave a wrong known answer on a device. See known_answers.h.
struct KernelFailure {
  std::string kernel;
  Precision precision = Precision::f32;
  std::string message;  ///< a sentence that names the device, the kernel and what was wrong
};

struct Batch;         // batch.h
struct CombineOp;     // combine.h
class VendorLibrary;  // vendor_collectives.h
class Claim;          // claim.h
struct PlanSettings;
struct Graph;  // graph/graph.h
struct NodeRange;

class Device : public Interface {
 public:
  virtual const DeviceInfo& info() const = 0;
  virtual std::int64_t free_memory() = 0;

  /// Keeps this the thread's GPU until the result, which may be null, ends on the same thread. Our
  /// own calls select it and put the caller's back, but an MPI that takes GPU memory does not.
  virtual std::unique_ptr<Interface> select() { return nullptr; }

  /// Both throw InputError if the memory is not there.
  virtual Buffer allocate(std::int64_t bytes) = 0;
  /// Host memory that the device's copy engines can reach.
  virtual Buffer allocate_pinned(std::int64_t bytes) = 0;
  /// Lets the copy engines reach host memory that is not this device's, for as long as the result
  /// lives. Null if the driver refuses.
  virtual Buffer pin(std::byte* memory, std::int64_t /*bytes*/) {
    return {memory, [](std::byte*) {}};
  }

  virtual std::unique_ptr<Stream> create_stream() = 0;
  /// Enqueues on a caller's cudaStream_t or hipStream_t, which stays the caller's; 0 is the default
  /// stream. Cheap enough for each call. A device without such streams makes a new one.
  virtual std::unique_ptr<Stream> borrow_stream(void* /*handle*/) { return create_stream(); }
  virtual std::unique_ptr<Event> create_event() = 0;

  /// The entries that this device can run, from the simplest up.
  virtual const std::vector<GemmKernel>& kernels() const = 0;
  /// What "auto" means: the best of our own kernels, chosen without timing.
  virtual std::unique_ptr<KernelPlan> plan_auto(const GemmOp& op) = 0;
  /// The same for a whole batch. Null if its products should be planned one by one.
  virtual std::unique_ptr<KernelPlan> plan_batch(const GemmOp& /*op*/, const Batch& /*batch*/) {
    return nullptr;
  }
  /// Never touches the operands. Only a convolution's plan has a kernel's name.
  virtual std::unique_ptr<KernelPlan> plan_layer(const LayerKernel& op);

  /// The device's own way to do some of the range's nodes, from its first on. Null for what it does
  /// not serve, or would not speed up. The graph has its memory, and must outlive the claim.
  virtual std::unique_ptr<Claim> claim(const Graph& graph, NodeRange range,
                                       const PlanSettings& settings);
  /// Whether its claims gain from a column of ones after a product's input of this width.
  virtual bool ones_column_pays(std::int64_t /*width*/) const { return false; }

  /// The vendor's library of collectives, such as "RCCL 2.21.5"; empty if it does not load.
  virtual std::string collectives_library() { return {}; }
  /// That library, or null.
  virtual VendorLibrary* vendor_collectives() { return nullptr; }
  /// Enqueues the op. Only GPUs have it; host memory has combine_on_host.
  virtual void combine(Stream& /*stream*/, const CombineOp& /*op*/) {
    throw std::logic_error("this device cannot combine arrays");
  }

  /// open_device fills this in, and plan_gemm keeps away from them.
  std::vector<KernelFailure> failed_kernels;
};

/// A family of devices. A GPU plug-in's entry point returns one.
class Backend : public Interface {
 public:
  virtual bool has_driver() { return true; }
  /// Throws RunError, with the reason, if the driver cannot be used.
  virtual std::vector<DeviceInfo> devices() = 0;
  /// Why this build cannot run on one of those, and the mend; empty if it can.
  virtual std::string obstacle(const DeviceInfo& /*info*/) { return {}; }
  virtual std::string version() = 0;
  /// `threads` is at least 1, and matters to the CPU only.
  virtual std::unique_ptr<Device> open(int index, int threads) = 0;
  /// Needs no open device. It may load a library, which is slow.
  virtual Sensors sensors(int index) = 0;
  virtual RangeMarker range_marker() { return {}; }
};

/// The one back end that is linked in. Defined in src/backends/cpu.
Backend& cpu_backend();

}  // namespace gemmate
