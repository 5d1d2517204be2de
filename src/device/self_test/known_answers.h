#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/device.h"

// A quick test of each of our kernels, for GPUs and compilers that we have never run on.
namespace gemmate {

/// Stands for the fused loss and the fused optimizer among a device's failed_kernels.
inline constexpr const char* fused_kernels = "fused";
/// The same for a kernel that does whole steps.
inline constexpr const char* whole_step_kernels = "whole step";

struct KnownAnswer {
  std::string name;    ///< "mma in bf16", "loss in f32"
  std::string kernel;  ///< the GEMM's entry, or one of those two; empty for any other op
  Precision precision = Precision::f32;
  /// Says what is wrong, or is empty. It has no value if the device has no such kernel.
  std::function<std::optional<std::string>()> check;
};

/// Every op but the GEMM, against the CPU's. Both arguments must outlive the result.
std::vector<KnownAnswer> op_answers(Device& device, Stream& stream);
/// Every entry but the vendor's, in each of its precisions.
std::vector<KnownAnswer> gemm_answers(Device& device, Stream& stream);
/// The vendor's entries. A library that is not installed counts as no kernel.
std::vector<KnownAnswer> vendor_answers(Device& device, Stream& stream);
/// The device's claim on whole steps, against the CPU's plain ops.
std::vector<KnownAnswer> step_answers(Device& device, Stream& stream);
/// The same steps, recorded as separate kernels and the device's smaller claims.
std::vector<KnownAnswer> recorded_step_answers(Device& device, Stream& stream);
/// The kernels of `op`'s kind and precision, or else the device's claims on runs of layers.
KnownAnswer layer_answer(const LayerKernel& op, bool fused, Device& device);
/// All of those, for every kind of layer and every precision.
std::vector<KnownAnswer> layer_answers(Device& device);

/// While the result lives, this thread plans the CPU's kernels in portable C++, so that the code
/// for the CPU's own instruction set has something else to be compared with. Defined in
/// src/backends/cpu.
std::unique_ptr<Interface> use_portable_cpu_kernels();

/// Runs the checks whose verdicts are not yet kept under `key`, in this process or in the cache
/// folder, and fills in `device.failed_kernels`. Other ops than GEMMs have no stand-in, so if one
/// of them is wrong, this throws InputError.
void check_known_answers(Device& device, const std::string& key);

/// Runs one layer_answer in the same way, when a graph first needs it, so that programs without
/// such layers do not wait for it. Returns whether it was right; a wrong plain kernel throws
/// InputError. It passes a device that check_known_answers has not seen.
bool check_layer_answer(Device& device, const LayerKernel& op, bool fused);

/// All that verdicts depend on: the GPU, its driver, the plug-in's bytes and the settings.
std::string known_answers_key(const DeviceInfo& info, Backend& backend);

/// False if GEMMATE_KNOWN_ANSWERS is off.
bool known_answers_wanted();

/// Whether an error's text, which is all that a KernelFailure keeps, tells of a full device.
bool is_shortage(std::string_view error);

}  // namespace gemmate
