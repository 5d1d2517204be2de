// Which of the NVIDIA kernels a GPU can run, and which one `auto` takes.

#include <cstdlib>
#include <string_view>

#include "backends/gpu/nvidia/routes.h"
#include "device/fused_ops.h"
#include "device/whole_step.h"
#include "gemmate/error.h"

namespace gemmate::gpu {
namespace {

constexpr bool has_mma = GEMMATE_HAS_MMA;
constexpr bool has_hopper = GEMMATE_HAS_HOPPER;
constexpr bool has_cublas = GEMMATE_HAS_CUBLAS;

bool hopper_wanted() {
  const char* setting = std::getenv("GEMMATE_GPU_HOPPER");
  const std::string_view text = setting != nullptr ? setting : "on";
  if (text != "on" && text != "off") {
    throw InputError(concat("GEMMATE_GPU_HOPPER is '", text, "'; use on or off"));
  }
  return text == "on";
}

bool sums_in_f64(const GemmOp& op) {
  return op.precision == Precision::f64 || op.precision == Precision::f32;
}

// A template, so that a build without these kernels does not refer to them.
template <bool built = has_mma>
Route any_mma(const GpuTraits& gpu, const GemmOp& op) {
  if constexpr (built) return sums_in_f64(op) ? route_mma_f64(gpu, op) : route_mma_narrow(gpu, op);
  throw RunError("this build has no mma kernels");
}

/// The split has a floor under its error, while SGEMM's falls with k. For a small C, SGEMM also
/// cuts k short to fill the chip.
bool split_is_accurate(const GemmOp& op) {
  const auto [m, n, k] = size_of_product(op);
  return k >= 512 && m * n >= 1 << 19;
}

/// The bf16 parts take half as much memory again as the operands, which callers do not budget for.
bool bf16_parts_are_small(const GemmOp& op) {
  const auto [m, n, k] = size_of_product(op);
  return (m + n) * k <= 1 << 28;
}

template <bool built = has_hopper>
Route any_hopper(const GpuTraits& gpu, const GemmOp& op) {
  if constexpr (built) {
    if (op.precision != Precision::f32) return route_hopper(gpu, op);
    if (!split_is_accurate(op)) return any_mma(gpu, op);
    return route_split_f16(gpu, op,
                           bf16_parts_are_small(op) ? route_split_bf16(gpu, op) : any_mma(gpu, op));
  }
  throw RunError("this build has no Hopper kernels");
}

/// A weight gradient's operands are sparse and range widely, so the f16 split would be in vain.
template <bool built = has_hopper>
std::optional<Route> descent_in_f32(const GpuTraits& gpu, const DescentOp& op) {
  if constexpr (built) {
    if (op.gradient.epilogue.alpha == 0 || !split_is_accurate(op.gradient) ||
        !bf16_parts_are_small(op.gradient))
      return std::nullopt;
    Route route = route_split_bf16(gpu, op.gradient);
    route.run = [multiply = route.run, update = op.update](Launcher& launcher, Guard guard) {
      multiply(launcher, guard);
      launch(launcher, update);
    };
    return route;
  }
  return std::nullopt;
}

}  // namespace

void find_features(GpuTraits& gpu, const DeviceProperties& properties) {
  const int capability = properties.major * 10 + properties.minor;
  cudaFuncAttributes code{};
  const Status status = cudaFuncGetAttributes(&code, sample_kernel());
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    static_cast<void>(cudaGetLastError());
    throw InputError(concat("this gemmate has no code for the ", properties.name,
                            "; install it again with CUDAARCHS=", capability));
  }
  check(status, "load a kernel");

  // What counts is the architecture that the code was written for, which may be an older one.
  const bool newest_wanted = hopper_wanted();
  gpu.early_launch = code.ptxVersion >= 90 && newest_wanted;
  gpu.matrix_cores = has_mma && code.ptxVersion >= 80 && gpu.shared_bytes >= 99 * 1024;
  gpu.fast_f64 = gpu.matrix_cores && properties.minor == 0 && properties.major <= 10;
  gpu.hopper = has_hopper && capability == 90 && newest_wanted && gpu.shared_bytes >= 227 * 1024;
}

std::vector<GemmKernel> native_kernels(Device& device, const GpuTraits& gpu) {
  std::vector<GemmKernel> kernels;
  if (gpu.matrix_cores) kernels.push_back(table_entry(gpu, "mma", any_mma<>));
  if (gpu.hopper) {
    kernels.push_back(
        table_entry(gpu, "hopper", any_hopper<>,
                    {Precision::f32, Precision::tf32, Precision::bf16, Precision::f16}));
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

Route route_auto(const GpuTraits& gpu, const GemmOp& op) {
  const bool plain_cores = op.precision == Precision::f64   ? !gpu.fast_f64
                           : op.precision == Precision::f32 ? !gpu.hopper
                                                            : !gpu.matrix_cores;
  if (plain_cores) return route_register_tiled(gpu, op);
  if (!gpu.hopper || op.precision == Precision::f64) return any_mma(gpu, op);

  // wgmma may need a pass over the operands first, and takes longer to start.
  const Route newer = any_hopper(gpu, op);
  const Route older = any_mma(gpu, op);
  return newer.cycles < older.cycles ? newer : older;
}

std::optional<Route> route_head([[maybe_unused]] const GpuTraits& gpu,
                                [[maybe_unused]] const HeadOp& op) {
  if constexpr (has_hopper) {
    if (gpu.hopper) return route_hopper_head(gpu, op);
  }
  return std::nullopt;
}

std::optional<Route> route_descent([[maybe_unused]] const GpuTraits& gpu,
                                   [[maybe_unused]] const DescentOp& op) {
  if constexpr (has_hopper) {
    if (gpu.hopper && op.gradient.precision == Precision::f32) return descent_in_f32(gpu, op);
    if (gpu.hopper) return route_hopper_descent(gpu, op);
  }
  return std::nullopt;
}

}  // namespace gemmate::gpu
