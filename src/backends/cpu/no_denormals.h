#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace gemmate::cpu {

/// While it lives, this thread takes denormals as zero: Intel's cores spend over 100 cycles on an
/// operation with one. Arm's do not, so there it does nothing.
class [[maybe_unused]] NoDenormals {
#if defined(__x86_64__)
 public:
  NoDenormals() { _mm_setcsr(before_ | flush_results | zero_operands); }
  ~NoDenormals() { _mm_setcsr(before_); }
  NoDenormals(const NoDenormals&) = delete;
  NoDenormals& operator=(const NoDenormals&) = delete;

 private:
  static constexpr unsigned flush_results = 1U << 15;
  static constexpr unsigned zero_operands = 1U << 6;
  unsigned before_ = _mm_getcsr();
#endif
};

}  // namespace gemmate::cpu
