// Which of the AMD kernels a GPU can run, and which one `auto` takes.

#include "backends/gpu/amd/routes.h"
#include "device/whole_step.h"
#include "gemmate/error.h"

namespace gemmate::gpu {
namespace {

constexpr bool has_hipblas = GEMMATE_HAS_HIPBLAS;

/// `list` has a space between names.
bool is_listed(const std::string& name, const char* list) {
  return concat(" ", list, " ").find(concat(" ", name, " ")) != std::string::npos;
}

}  // namespace

void find_features(GpuTraits& gpu, const DeviceProperties& properties) {
  // The runtime is not asked, since some releases abort when they find no code for a GPU.
  const std::string architecture = architecture_of(properties);
  if (!is_listed(architecture, GEMMATE_HIP_ARCHITECTURES)) {
    throw InputError(concat("this gemmate has no code for the ", properties.name,
                            "; install it again with CMAKE_ARGS=-DCMAKE_HIP_ARCHITECTURES=",
                            architecture, ", or hide that GPU with HIP_VISIBLE_DEVICES"));
  }
  gpu.wave_lanes = properties.warpSize;
  // Those that matrix_instructions.cuh knows.
  gpu.matrix_cores = is_listed(architecture, "gfx90a gfx942 gfx1100 gfx1101");
}

std::vector<GemmKernel> native_kernels(Device& device, const GpuTraits& gpu) {
  std::vector<GemmKernel> kernels;
  if (gpu.matrix_cores) {
    kernels.push_back(table_entry(gpu, matrix_kernel_name(gpu), route_matrix_cores,
                                  {Precision::bf16, Precision::f16}));
  }
  if constexpr (has_hipblas) {
    // On any other GPU, rocBLAS may have no kernels, and then it aborts the process.
    if (is_listed(device.info().architecture,
                  "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1200 gfx1201")) {
      kernels.push_back(hipblas_kernel(gpu));
    }
  }
  return kernels;
}

std::unique_ptr<WholeStepPlan> native_whole_step(const GpuTraits&, const WholeStepOp&) {
  return nullptr;
}

Route route_auto(const GpuTraits& gpu, const GemmOp& op) {
  return gpu.matrix_cores && size_of(op.a.type) == 2 ? route_matrix_cores(gpu, op)
                                                     : route_register_tiled(gpu, op);
}

std::optional<Route> route_head(const GpuTraits&, const HeadOp&) { return std::nullopt; }
std::optional<Route> route_descent(const GpuTraits&, const DescentOp&) { return std::nullopt; }

}  // namespace gemmate::gpu
