#include <sys/mman.h>

#include <cstdlib>
#include <fstream>
#include <string>

#include "backends/cpu/cpu_stream.h"
#include "backends/cpu/fusions/cpu_step.h"
#include "backends/cpu/fusions/pooled_convolution.h"
#include "backends/cpu/gemm/batched_gemm.h"
#include "backends/cpu/gemm/blocked_gemm.h"
#include "backends/cpu/gemm/kernel_table.h"
#include "backends/cpu/gemm/split_k.h"
#include "backends/cpu/layers/layer_plans.h"
#include "backends/cpu/sensors.h"
#include "core/host.h"
#include "core/numbers.h"
#include "core/process.h"
#include "core/text.h"
#include "gemmate/error.h"

namespace gemmate::cpu {
namespace {

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

const DeviceInfo& cpu_info() {
  return per_process([] {
    return DeviceInfo{.backend = "cpu",
                      .name = processor_name(),
                      .architecture = instruction_sets().back()->name,
                      .memory_bytes = total_host_memory()};
  });
}

class BlockedPlan final : public KernelPlan {
 public:
  BlockedPlan(const GemmOp& op, const InstructionSet& set, int threads)
      : name_(set.name), gemm_(op, set.kernel(op.precision), threads) {}

  std::string kernel() const override { return name_; }
  std::string describe() const override { return concat(name_, ": ", gemm_.describe()); }
  std::int64_t workspace_bytes() const override { return gemm_.workspace_bytes(); }

  void enqueue(Stream& stream, std::byte* workspace) const override {
    static_cast<CpuStream&>(stream).submit(
        gemm_.worth_threads() ? Threading::parallel : Threading::small,
        [this, workspace](const Team& team) { gemm_.run(team, workspace); });
  }

 private:
  const char* name_;
  BlockedGemm gemm_;
};

std::unique_ptr<KernelPlan> plan_blocked(const GemmOp& op, const InstructionSet& set, int threads) {
  if (should_split_k(op, threads)) return plan_split_k(op, set, threads);
  return std::make_unique<BlockedPlan>(op, set, threads);
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads), kernels_(ladder_kernels()) {
    for (const InstructionSet* set : instruction_sets()) {
      const auto precisions =
          set->bf16 != nullptr ? std::vector{Precision::bf16} : every_precision();
      kernels_.push_back({set->name, precisions,
                          [=](const GemmOp& op) { return plan_blocked(op, *set, threads); }});
    }
    for (const GemmKernel& kernel : vendor_kernels(threads)) kernels_.push_back(kernel);
  }

  const DeviceInfo& info() const override { return cpu_info(); }
  std::int64_t free_memory() override { return available_host_memory(); }

  Buffer allocate(std::int64_t bytes) override {
    constexpr std::int64_t huge_page = 2 << 20;
    // Linux promises memory that it lacks, and kills the process later. Asking what is free reads
    // several files, so small requests skip that.
    const bool plausible = bytes >= 0 && (bytes < 8 * huge_page || bytes <= free_memory());
    const bool huge = bytes >= huge_page;
    void* memory = nullptr;
    if (!plausible || posix_memalign(&memory, huge ? huge_page : 256, bytes) != 0) {
      throw InputError(concat("cpu: ", format_bytes(static_cast<double>(bytes)),
                              " of memory is needed, and ",
                              format_bytes(static_cast<double>(free_memory())),
                              " is free; use a smaller model, batch or matrix"));
    }
    if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
    return {static_cast<std::byte*>(memory), [](std::byte* data) { std::free(data); }};
  }
  Buffer allocate_pinned(std::int64_t bytes) override { return allocate(bytes); }

  std::unique_ptr<Stream> create_stream() override { return std::make_unique<CpuStream>(threads_); }
  std::unique_ptr<Event> create_event() override { return create_cpu_event(); }

  const std::vector<GemmKernel>& kernels() const override { return kernels_; }
  std::unique_ptr<KernelPlan> plan_auto(const GemmOp& op) override {
    return plan_blocked(op, best_set(op), threads_);
  }
  std::unique_ptr<KernelPlan> plan_batch(const GemmOp& op, const Batch& batch) override {
    return cpu::plan_batch(op, batch, best_set(op), threads_);
  }
  std::unique_ptr<KernelPlan> plan_layer(const LayerKernel& kernel) override {
    return std::visit([this](const auto& op) { return cpu::plan_layer(op, threads_); }, kernel);
  }
  std::unique_ptr<Claim> claim(const Graph& graph, NodeRange range,
                               const PlanSettings& settings) override {
    if (auto pooled = claim_pooled_convolution(graph, range, settings, threads_)) return pooled;
    return claim_whole_step(graph, range, settings, [this](const WholeStepOp& op) {
      return plan_cpu_step(*this, op, threads_);
    });
  }

 private:
  int threads_;
  std::vector<GemmKernel> kernels_;
};

class CpuBackend final : public Backend {
 public:
  std::vector<DeviceInfo> devices() override { return {cpu_info()}; }
  std::string version() override { return concat("OpenMP ", _OPENMP); }
  std::unique_ptr<Device> open(int /*index*/, int threads) override {
    return std::make_unique<CpuDevice>(threads);
  }
  Sensors sensors(int /*index*/) override { return open_sensors(); }
};

}  // namespace
}  // namespace gemmate::cpu

gemmate::Backend& gemmate::cpu_backend() {
  return per_process([] { return cpu::CpuBackend(); });
}
