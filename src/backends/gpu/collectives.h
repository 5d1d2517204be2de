#pragma once

#include <memory>
#include <string>

#include "backends/gpu/launcher.h"
#include "device/combine.h"
#include "device/vendor_collectives.h"

namespace gemmate::gpu {

void launch(Launcher& launcher, const CombineOp& op);

/// Such as "NCCL 2.28.9"; empty if the library does not load.
std::string collectives_version();

/// Null if the library does not load.
std::unique_ptr<VendorLibrary> load_collectives(const GpuTraits& gpu);

}  // namespace gemmate::gpu
