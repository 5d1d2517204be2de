// AVX-512's tile with vdpbf16ps, to which a pair of bf16 values is what a float is to an FMA.
#include "backends/cpu/simd/avx512.h"
#include "backends/cpu/simd/pack_pairs.h"

namespace gemmate::cpu {
namespace {

struct Local {
  static constexpr bool pairs = true;
};
using Pairs = Avx512Floats<Local>;

void multiply_pairs(const Strip& strip) {
  Strip pairs = strip;
  pairs.depth = ceil_div(strip.depth, 2);
  pairs.a_row_stride /= 2;
  pairs.b_panel_stride /= 2;
  multiply_strip<Pairs>(pairs);
}

struct PairProducts : Pairs {
  static Vector fma(Vector sum, Vector a, Vector b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};

std::int64_t multiply_pairs_in_registers(std::int64_t rounds) {
  return 2 * multiply_add_in_registers<PairProducts>(rounds);
}

}  // namespace

constinit const MicroKernel avx512bf16_kernel = [] {
  MicroKernel kernel = assemble_pair_kernel<Pairs, 2>(
      Pairs::tile_rows, Pairs::tile_vectors * Pairs::lanes, multiply_pairs);
  kernel.multiply_add_in_registers = multiply_pairs_in_registers;
  return kernel;
}();

}  // namespace gemmate::cpu
