// Makes a BLAS call's product where we expect to be faster. The rule reads no clock, so that equal
// calls give equal bits.
#include <cfenv>
#include <exception>
#include <string_view>

#include "backends/cpu/instruction_set.h"
#include "dropin/cpu_product.h"
#include "dropin/offers.h"
#include "dropin/run/failure.h"

namespace gemmate::dropin {
namespace {

Rival own_class(Precision precision) {
  const std::string_view name = cpu::best_set(precision).name;
  return name == "avx512" ? Rival::avx512 : name == "avx2" ? Rival::avx2 : Rival::sse;
}

/// From `benchmarks/run_blas.py --sweep`. Tuned libraries have special kernels for thin products.
bool gains(const BlasOffer& offer) {
  if (offer.rival == Rival::plain_loops) return true;
  const BlasCall& call = offer.call;
  const Rival own = own_class(call.precision());
  if (own > offer.rival) return std::min(call.m, call.n) >= 16 && call.multiply_adds() >= 0x1p21;
  return own == offer.rival && own != Rival::sse && std::min({call.m, call.n, call.k}) >= 128 &&
         call.multiply_adds() >= 0x1p24;
}

}  // namespace

Refusal gemmate_take_blas(const BlasOffer& offer) {
  try {
    if (!gains(offer)) return no_gain;
    if (fegetexcept() > 0) return "the program traps floating-point exceptions";
    const cpu::BorrowedThreads threads(offer.pool);
    multiply_on_cpu(offer.call, offer.threads > 0 ? offer.threads : cpu_thread_count());
    return nullptr;
  } catch (const std::exception& error) {
    return refusal_for(error);
  }
}

}  // namespace gemmate::dropin
