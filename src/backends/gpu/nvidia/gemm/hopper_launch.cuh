#pragma once

// The host's side of the kernels that use the Hopper ring: tilings, tensor maps and grids.

#include "backends/gpu/nvidia/gemm/hopper_ring.cuh"
#include "backends/gpu/nvidia/kernels.h"

namespace gemmate::gpu {

using HopperKernel = KernelOf<HopperProduct>;

/// Each operand has `planes` matrices of 16 bits, or one of tf32.
Tiling hopper_tiling(const GpuTraits& gpu, const GemmOp& op, std::span<const TileShape> shapes,
                     int planes, double repeats_in_a = 1, double split_penalty = 0);

HopperProduct hopper_product(const GemmOp& op, const Tiling& tiling, const PlanarOperand& a,
                             const PlanarOperand& b, const Output& output);

HopperPatchProduct hopper_product(const PatchGemm& gemm, const Tiling& tiling, const Operand& b,
                                  const Output& output);

/// For kernels that store as origin_of asks.
HopperProduct with_inner_tiles(HopperProduct product, const GemmOp& op, const TileShape& tile);

Grid hopper_grid(const GpuTraits& gpu, const HopperProduct& product, int threads, int shared_bytes);

/// The product, and the sum of its splits if the tiling uses split-K.
void launch_hopper(Launcher& launcher, const HopperKernel& kernel, const GemmOp& op,
                   const Tiling& tiling, const PlanarOperand& a, const PlanarOperand& b,
                   Guard guard);

/// launch_hopper on the op's own operands, which are first repacked if they must be.
KernelChoice hopper_choice(const GpuTraits& gpu, const GemmOp& op, const HopperKernel& kernel,
                           const Tiling& tiling);

}  // namespace gemmate::gpu
