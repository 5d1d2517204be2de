#include "device/planning.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "core/process.h"
#include "core/text.h"
#include "device/batch.h"
#include "device/timing.h"
#include "gemmate/error.h"

namespace gemmate {
namespace {

const KernelFailure* failure_of(const Device& device, const std::string& name,
                                Precision precision) {
  for (const KernelFailure& failure : device.failed_kernels) {
    if (failure.kernel == name && failure.precision == precision) return &failure;
  }
  return nullptr;
}

/// An entry may pass an op on to another, or fall back to one.
const KernelFailure* failure_of(const Device& device, const KernelPlan& plan, Precision precision) {
  if (device.failed_kernels.empty()) return nullptr;
  const std::unique_ptr<KernelPlan> native = plan.without_emulation();
  for (const std::string& name :
       {plan.kernel(), plan.fallback_kernel(), native ? native->kernel() : ""}) {
    if (const KernelFailure* failure = failure_of(device, name, precision)) return failure;
  }
  return nullptr;
}

void refuse(const KernelFailure* failure) {
  if (failure != nullptr) throw InputError(concat(failure->message, "; or use another kernel"));
}

/// The device's own choice, or else the best of our entries that gave the known answers.
std::unique_ptr<KernelPlan> plan_auto(Device& device, const GemmOp& op) {
  const auto sound = [&](const auto& name_or_plan) {
    return failure_of(device, name_or_plan, op.precision) == nullptr;
  };
  std::unique_ptr<KernelPlan> plan = device.plan_auto(op);
  for (auto kernel = device.kernels().rbegin(); !sound(*plan) && kernel != device.kernels().rend();
       ++kernel) {
    if (!kernel->vendor && std::ranges::count(kernel->precisions, op.precision) > 0 &&
        sound(kernel->name)) {
      plan = kernel->plan(op);
    }
  }
  refuse(failure_of(device, *plan, op.precision));
  return plan;
}

const GemmKernel& find_kernel(const Device& device, const std::string& name, Precision precision) {
  std::vector<std::string> choices = {"auto", "fastest"};
  bool known = false;
  for (const GemmKernel& kernel : device.kernels()) {
    const bool accepts = std::ranges::count(kernel.precisions, precision) > 0;
    if (kernel.name == name && accepts) {
      refuse(failure_of(device, name, precision));
      return kernel;
    }
    known = known || kernel.name == name;
    if (accepts) choices.push_back(kernel.name);
  }
  throw InputError(concat(device.info().label(), " has no kernel '", name, "'",
                          known ? concat(" for ", name_of(precision)) : "", "; use one of ",
                          join(choices)));
}

void check_op(const GemmOp& op) {
  const auto& [a, b, c, precision, epilogue] = op;
  if (a.rows < 0 || a.cols < 0 || b.cols < 0 || a.cols != b.rows || c.rows != a.rows ||
      c.cols != b.cols) {
    throw InputError(concat("cannot multiply ", a.rows, " x ", a.cols, " by ", b.rows, " x ",
                            b.cols, " into ", c.rows, " x ", c.cols));
  }
  const DType storage = storage_type(precision);
  if (a.type != storage || b.type != storage ||
      (c.type != storage && c.type != accumulator_type(precision))) {
    throw InputError(concat("a product in ", name_of(precision), " cannot take ", name_of(a.type),
                            " times ", name_of(b.type), " into ", name_of(c.type)));
  }
}

/// "auto", the last two of our own entries, which are the tuned ones, and the vendors'.
std::vector<std::string> contenders(const Device& device, Precision precision) {
  std::vector<std::string> names = {"auto"};
  int own = 0;
  for (auto kernel = device.kernels().rbegin(); kernel != device.kernels().rend(); ++kernel) {
    if (std::ranges::count(kernel->precisions, precision) > 0 && (kernel->vendor || ++own <= 2)) {
      names.push_back(kernel->name);
    }
  }
  return names;
}

std::string time_contenders(Device& device, const GemmOp& op) {
  Stopwatch watch(device);
  const ScratchGemm scratch(device, watch.stream(), op);
  std::vector<std::string> names;
  std::set<std::string> seen;
  std::vector<std::function<void()>> runs;
  std::int64_t workspace_bytes = 0;
  Buffer workspace;
  for (const std::string& name : contenders(device, op.precision)) {
    try {
      const std::shared_ptr<KernelPlan> plan = plan_gemm(device, scratch.op(), name);
      if (!seen.insert(plan->describe()).second) continue;
      workspace_bytes = std::max(workspace_bytes, plan->workspace_bytes());
      names.push_back(name);
      runs.emplace_back([&, plan] { plan->enqueue(watch.stream(), workspace.get()); });
    } catch (const InputError&) {
      if (name == "auto") throw;  // Any other is a library that is not installed, or is faulty.
    }
  }
  workspace = device.allocate(workspace_bytes);
  return names[watch.fastest(runs)];
}

/// The winner is kept while the process lives, so that equal products give equal bits.
std::unique_ptr<KernelPlan> plan_fastest(Device& device, const GemmOp& op) {
  auto& [mutex, winners] =
      per_process([] { return std::pair<std::mutex, std::map<std::string, std::string>>(); });
  std::unique_ptr<KernelPlan> automatic = plan_auto(device, op);
  if (op.c.empty() || op.a.cols == 0) return automatic;

  const std::string key = concat(device.info().label(), automatic->describe(), timing_key(op));
  const std::lock_guard lock(mutex);
  if (!winners.contains(key)) {
    const bool fits = ScratchGemm::bytes(op) < device.free_memory() / 3;
    winners.emplace(key, fits ? time_contenders(device, op) : "auto");
  }
  return plan_gemm(device, op, winners[key]);
}

}  // namespace

void check_kernel(const Device& device, const std::string& kernel, Precision precision) {
  if (kernel != "auto" && kernel != "fastest") find_kernel(device, kernel, precision);
}

std::unique_ptr<KernelPlan> plan_gemm(Device& device, const GemmOp& op, const std::string& kernel) {
  check_op(op);
  if (kernel == "auto") return plan_auto(device, op);
  if (kernel == "fastest") return plan_fastest(device, op);
  std::unique_ptr<KernelPlan> plan = find_kernel(device, kernel, op.precision).plan(op);
  refuse(failure_of(device, *plan, op.precision));
  return plan;
}

std::unique_ptr<KernelPlan> with_workspace(std::unique_ptr<KernelPlan> plan,
                                           const std::function<void(std::int64_t bytes)>& reserve) {
  try {
    reserve(plan->workspace_bytes());
  } catch (const std::exception&) {
    plan = plan->without_emulation();
    if (plan == nullptr) throw;
    reserve(plan->workspace_bytes());
  }
  return plan;
}

std::unique_ptr<KernelPlan> plan_batch(Device& device, const GemmOp& op, const Batch& batch,
                                       const std::string& kernel) {
  if (batch.axes.empty() || kernel != "auto") return nullptr;
  check_op(op);
  std::unique_ptr<KernelPlan> plan = device.plan_batch(op, batch);
  if (plan && failure_of(device, *plan, op.precision) != nullptr) return nullptr;
  return plan;
}

}  // namespace gemmate
