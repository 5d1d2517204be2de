#pragma once

#include <memory>
#include <string>

#include "device/device.h"

namespace gemmate {

/// Throws InputError unless `kernel` is "auto", "fastest", or an entry that takes `precision`.
void check_kernel(const Device& device, const std::string& kernel, Precision precision);

/// Checks the op, and plans it with the kernel of that name. Never touches the operands.
std::unique_ptr<KernelPlan> plan_gemm(Device& device, const GemmOp& op,
                                      const std::string& kernel = "auto");

/// Likewise for a whole batch. Null if its products must go through plan_gemm one by one.
std::unique_ptr<KernelPlan> plan_batch(Device& device, const GemmOp& op, const Batch& batch,
                                       const std::string& kernel);

/// Has `reserve` allocate the plan's workspace, and returns the plan. If that throws, it tries
/// again without emulation.
std::unique_ptr<KernelPlan> with_workspace(std::unique_ptr<KernelPlan> plan,
                                           const std::function<void(std::int64_t bytes)>& reserve);

}  // namespace gemmate
