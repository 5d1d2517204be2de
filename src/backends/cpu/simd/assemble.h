#pragma once

#include "backends/cpu/instruction_set.h"
#include "backends/cpu/ops/elementwise.h"
#include "backends/cpu/simd/assemble_layers.h"
#include "backends/cpu/simd/dots.h"
#include "backends/cpu/simd/finish.h"
#include "backends/cpu/simd/pack.h"
#include "backends/cpu/simd/peak.h"
#include "backends/cpu/simd/sparse.h"
#include "backends/cpu/simd/strip.h"
#include "backends/cpu/simd/terms.h"

namespace gemmate::cpu {

/// What follows from a vector's element type and size. An instruction set adds `tile_rows`,
/// `tile_vectors`, `masks_are_free`, `sum_tile`, `leave`, `in_register`, `fma`, `load_first`,
/// `store_first`, `transpose` and, for float, `widen`, `keep_nonzero` and `keep_terms`.
template <class Element, int Bytes>
struct VectorBase {
  using Real = Element;
  typedef Real Vector __attribute__((vector_size(Bytes)));
  typedef Real Unaligned __attribute__((vector_size(Bytes), aligned(sizeof(Real))));
  static constexpr int lanes = Bytes / sizeof(Real);

  [[gnu::always_inline]] static Vector broadcast(Real value) { return value - Vector{}; }
  [[gnu::always_inline]] static Vector load(const Real* from) {
    return *reinterpret_cast<const Unaligned*>(from);
  }
  [[gnu::always_inline]] static void store(Real* to, Vector value) {
    *reinterpret_cast<Unaligned*>(to) = value;
  }
};

template <class Simd>
constexpr MicroKernel narrow_kernel = {.tile_rows = Dots<Simd>::rows,
                                       .tile_cols = Dots<Simd>::width,
                                       .lanes = Simd::lanes,
                                       .operand_type = dtype_of<typename Simd::Real>(),
                                       .pack_a = pack_panels<Simd>,
                                       .pack_b = Dots<Simd>::pack_b,
                                       .multiply = Dots<Simd>::multiply,
                                       .finish = finish_block<Simd>,
                                       .widens_a = true};

template <class Simd>
constexpr MicroKernel assemble_kernel() {
  return {.tile_rows = Simd::tile_rows,
          .tile_cols = Simd::tile_vectors * Simd::lanes,
          .lanes = Simd::lanes,
          .operand_type = dtype_of<typename Simd::Real>(),
          .pack_a = pack_panels<Simd>,
          .pack_b = pack_panels<Simd>,
          .multiply = multiply_strip<Simd>,
          .finish = finish_block<Simd>,
          .narrow = &narrow_kernel<Simd>,
          .reads_b_in_place = true,
          .multiply_add_in_registers = multiply_add_in_registers<Simd>};
}

template <class Floats, class Doubles>
constexpr InstructionSet assemble(const char* name) {
  return {.name = name,
          .f32 = assemble_kernel<Floats>(),
          .f64 = assemble_kernel<Doubles>(),
          .convert = Elementwise<Floats>::convert,
          .gather = Elementwise<Floats>::gather,
          .loss = Elementwise<Floats>::loss,
          .column_sum = Elementwise<Floats>::column_sum,
          .optimize = Elementwise<Floats>::optimize,
          .sparse = {Sparse<Floats>::compress, Sparse<Floats>::template multiply<>,
                     Sparse<Floats>::finish, Sparse<Floats>::use_gradient},
          .terms = {Terms<Floats>::list_by_filter, Terms<Floats>::list_by_pixel,
                    Terms<Floats>::template multiply<>},
          .layer_loops = {assemble_layers<Doubles, double>(), assemble_layers<Floats, float>(),
                          assemble_layers<Floats, BFloat16>(), assemble_layers<Floats, Half>()}};
}

}  // namespace gemmate::cpu
