// Which of the NVIDIA kernels a GPU can run, and which one `auto` takes.

#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "backends/gpu/fusions/fused_ops.h"
#include "backends/gpu/nvidia/features.h"
#include "backends/gpu/nvidia/gemm/ozaki/ozaki.h"
#include "backends/gpu/nvidia/gemm/split/split.h"
#include "backends/gpu/nvidia/kernels.h"
#include "backends/whole_step.h"
#include "core/process.h"
#include "gemmate/error.h"

namespace gemmate::gpu {
namespace {

constexpr bool has_mma = GEMMATE_HAS_MMA;
constexpr bool has_hopper = GEMMATE_HAS_HOPPER;
constexpr bool has_cublas = GEMMATE_HAS_CUBLAS;

/// Nothing if the variable is not set.
std::optional<bool> switch_of(const char* name) {
  const char* setting = std::getenv(name);
  if (setting == nullptr) return std::nullopt;
  const std::string_view text = setting;
  if (text != "on" && text != "off")
    throw InputError(concat(name, " is '", text, "'; use on or off"));
  return text == "on";
}

template <bool built = has_mma>
CoreRates measure_rates(const GpuTraits& gpu) {
  if constexpr (built) {
    if (gpu.matrix_cores) {
      // Once, since on a busy GPU each probe waits for its turn.
      auto& [mutex, known] =
          per_process([] { return std::pair<std::mutex, std::map<int, CoreRates>>(); });
      const std::lock_guard lock(mutex);
      if (!known.contains(gpu.index)) {
        known[gpu.index] = {measure_f64_rate(gpu), measure_f32_rate(gpu), measure_f16_rate(gpu),
                            measure_int8_rate(gpu)};
      }
      return known[gpu.index];
    }
  }
  return {};
}

/// For each multiprocessor. Memory moves data twice in each of its cycles.
double peak_bytes_per_cycle(const GpuTraits& gpu) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, gpu.index), "describe a device");
    return static_cast<double>(value);
  };
  return 2 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) /
         8 / attribute(cudaDevAttrClockRate) / gpu.multiprocessors;
}

bool sums_in_f64(const GemmOp& op) {
  return op.precision == Precision::f64 || op.precision == Precision::f32;
}

// A template, so that a build without these kernels does not refer to them.
template <bool built = has_mma>
KernelChoice any_mma(const GpuTraits& gpu, const GemmOp& op) {
  if constexpr (built)
    return sums_in_f64(op) ? choose_mma_f64(gpu, op) : choose_mma_narrow(gpu, op);
  throw RunError("this build has no mma kernels");
}

/// In f64 or f32, with no parts or residues.
template <bool built_for_hopper = has_hopper>
KernelChoice choose_unsplit(const GpuTraits& gpu, const GemmOp& op) {
  if constexpr (built_for_hopper) {
    if (gpu.hopper && gpu.fast_f64 && op.precision == Precision::f64)
      return choose_hopper_f64(gpu, op);
  }
  return gpu.fast_f64 ? any_mma(gpu, op) : choose_register_tiled(gpu, op);
}

/// The split has a floor under its error, while SGEMM's falls with k. For a small C, SGEMM also
/// cuts k short to fill the chip.
bool split_is_accurate(const GemmOp& op) {
  const auto [m, n, k] = size_of_product(op);
  return (k >= 512 && m * n >= 1 << 19) || (k >= 256 && m * n >= 1 << 22);
}

/// The bf16 parts take half as much memory again as the operands, which callers do not budget for.
bool bf16_parts_are_small(const GpuTraits& gpu, const GemmOp& op) {
  const auto [m, n, k] = size_of_product(op);
  return (m + n) * k * 6 <= std::max(std::int64_t{3} << 29, gpu.memory_bytes / 16);
}

template <bool built = has_mma>
KernelChoice any_split(const GpuTraits& gpu, const GemmOp& op, PartsPlanner plan) {
  KernelChoice unsplit = choose_unsplit(gpu, op);
  if constexpr (built) {
    if (!split_is_accurate(op)) return unsplit;
    return choose_split_f16(
        gpu, op, plan,
        bf16_parts_are_small(gpu, op) ? choose_split_bf16(gpu, op, plan, unsplit) : unsplit);
  }
  return unsplit;
}

template <bool built = has_mma>
KernelChoice any_mma_split(const GpuTraits& gpu, const GemmOp& op) {
  if constexpr (built) return any_split(gpu, op, plan_mma_parts);
  throw RunError("this build has no mma kernels");
}

template <bool built = has_hopper>
KernelChoice any_hopper(const GpuTraits& gpu, const GemmOp& op) {
  if constexpr (built) {
    if (op.precision == Precision::f64) return choose_hopper_f64(gpu, op);
    return op.precision == Precision::f32 ? any_split(gpu, op, plan_hopper_parts)
                                          : choose_hopper(gpu, op);
  }
  throw RunError("this build has no Hopper kernels");
}

template <bool built = has_mma, bool built_for_hopper = has_hopper>
KernelChoice any_ozaki(const GpuTraits& gpu, const GemmOp& op) {
  if constexpr (built_for_hopper) {
    if (gpu.hopper)
      return ozaki::choose(gpu, op, ozaki::plan_hopper_bytes, choose_unsplit(gpu, op));
  }
  if constexpr (built)
    return ozaki::choose(gpu, op, ozaki::plan_mma_bytes, choose_unsplit(gpu, op));
  throw RunError("this build has no mma kernels");
}

/// For f64 and f32: the native arithmetic, or its emulation on narrower tensor cores.
KernelChoice choose_native_or_emulated(const GpuTraits& gpu, const GemmOp& op) {
  const bool f64 = op.precision == Precision::f64;
  KernelChoice native =
      f64 || gpu.hopper ? choose_unsplit(gpu, op) : choose_register_tiled(gpu, op);
  if (!gpu.matrix_cores) return native;
  KernelChoice emulated = f64          ? any_ozaki(gpu, op)
                          : gpu.hopper ? any_hopper(gpu, op)
                                       : any_mma_split(gpu, op);
  if (emulated.fallback.empty()) return native;

  // The model has an H100's rates, so another card's own may be the limit.
  const auto [m, n, k] = size_of_product(op);
  const double arithmetic = static_cast<double>(m * n) * static_cast<double>(k) /
                            ((f64 ? gpu.rates.f64 : gpu.rates.f32) * gpu.multiprocessors);
  const double gain = std::max(native.cycles, arithmetic) / emulated.cycles;
  // The model is fitted only to Hopper's f32 split, so elsewhere a small gain may be none.
  if (gain <= (gpu.hopper && !f64 ? 1 : 1.15)) return native;
  // cuBLAS reaches about 0.8 of the peak, also where our own kernel does not.
  emulated.gain = std::min(gain, arithmetic / 0.8 / emulated.cycles);
  emulated.native = std::make_shared<KernelChoice>(std::move(native));
  return emulated;
}

/// A weight gradient's operands are sparse and range widely, so the f16 split would be in vain.
template <bool built = has_hopper>
std::optional<KernelChoice> fused_optimizer_in_f32(const GpuTraits& gpu,
                                                   const FusedOptimizerOp& op) {
  if constexpr (built) {
    if (op.gradient.epilogue.alpha == 0 || !split_is_accurate(op.gradient) ||
        !bf16_parts_are_small(gpu, op.gradient))
      return std::nullopt;
    KernelChoice choice =
        choose_split_bf16(gpu, op.gradient, plan_hopper_parts, choose_unsplit(gpu, op.gradient));
    choice.run = [multiply = choice.run, update = op.update](Launcher& launcher, Guard guard) {
      multiply(launcher, guard);
      launch(launcher, update);
    };
    return choice;
  }
  return std::nullopt;
}

}  // namespace

void find_features(GpuTraits& gpu, const DeviceProperties& properties) {
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, sample_kernel()), "load a kernel");
  choose_features(gpu, {properties.major * 10 + properties.minor, code.ptxVersion, has_mma,
                        has_hopper, switch_of("GEMMATE_GPU_HOPPER").value_or(true)});
  gpu.rates = measure_rates(gpu);
  // A multiprocessor of an H100 has 128, and a GeForce card's 2.
  if (const auto fast = switch_of("GEMMATE_GPU_FAST_F64")) gpu.rates.f64 = *fast ? 128 : 2;
  gpu.fast_f64 = gpu.rates.f64 > 16 && gpu.matrix_cores;
  // The model is fitted to an H100. Faster memory would make it cut k where that does not pay.
  if (const double peak = peak_bytes_per_cycle(gpu); peak > 0)
    gpu.memory_bytes_per_cycle = std::min(gpu.memory_bytes_per_cycle, 0.8 * peak);
}

std::vector<GemmKernel> native_kernels(Device& device, const GpuTraits& gpu) {
  std::vector<GemmKernel> kernels;
  if (gpu.matrix_cores) {
    kernels.push_back(table_entry(gpu, "mma_split", any_mma_split<>, {Precision::f32}));
    kernels.push_back(table_entry(gpu, "mma", any_mma<>));
    kernels.push_back(table_entry(gpu, "ozaki", any_ozaki<>, {Precision::f64}));
  }
  if (gpu.hopper) {
    kernels.push_back(table_entry(gpu, "hopper", any_hopper<>));
  }
  if constexpr (has_cublas) {
    for (GemmKernel& kernel : cublas_kernels(device, gpu)) kernels.push_back(std::move(kernel));
  }
  return kernels;
}

std::unique_ptr<WholeStepPlan> native_whole_step([[maybe_unused]] const GpuTraits& gpu,
                                                 [[maybe_unused]] const WholeStepOp& op) {
  if constexpr (has_mma) return persistent::plan_steps(gpu, op);
  return nullptr;
}

KernelChoice choose_auto(const GpuTraits& gpu, const GemmOp& op) {
  if (sums_in_f64(op)) return choose_native_or_emulated(gpu, op);
  if (!gpu.matrix_cores) return choose_register_tiled(gpu, op);
  if (!gpu.hopper) return any_mma(gpu, op);

  // wgmma may need a pass over the operands first, and takes longer to start.
  const KernelChoice newer = any_hopper(gpu, op);
  const KernelChoice older = any_mma(gpu, op);
  return newer.cycles < older.cycles ? newer : older;
}

KernelChoice choose_auto_for_patches(const GpuTraits& gpu, const PatchGemm& gemm) {
  if constexpr (has_hopper) {
    if (const auto choice = gpu.hopper ? choose_hopper(gpu, gemm) : std::nullopt) return *choice;
  }
  if constexpr (has_mma) {
    if (gpu.matrix_cores && !sums_in_f64(gemm.op)) return choose_mma_narrow(gpu, gemm);
  }
  return choose_register_tiled_for_patches(gpu, gemm);
}

std::optional<KernelChoice> choose_native_pool_fusion([[maybe_unused]] const GpuTraits& gpu,
                                                      [[maybe_unused]] const PoolFusion& op) {
  if constexpr (has_mma) {
    if (!gpu.matrix_cores) return std::nullopt;
    if (const auto* forward = std::get_if<ConvolutionPoolOp>(&op)) {
      return choose_small_images(gpu, *forward);
    }
    if (const auto* backward = std::get_if<PooledConvolutionGradientOp>(&op)) {
      return choose_small_images(gpu, *backward);
    }
  }
  return std::nullopt;
}

std::optional<KernelChoice> choose_fused_loss([[maybe_unused]] const GpuTraits& gpu,
                                              [[maybe_unused]] const FusedLossOp& op) {
  if constexpr (has_hopper) {
    if (gpu.hopper) return choose_hopper_fused_loss(gpu, op);
  }
  return std::nullopt;
}

std::optional<KernelChoice> choose_fused_optimizer([[maybe_unused]] const GpuTraits& gpu,
                                                   [[maybe_unused]] const FusedOptimizerOp& op) {
  if constexpr (has_hopper) {
    if (gpu.hopper && op.gradient.precision == Precision::f32)
      return fused_optimizer_in_f32(gpu, op);
    if (gpu.hopper) return choose_hopper_fused_optimizer(gpu, op);
  }
  return std::nullopt;
}

}  // namespace gemmate::gpu
