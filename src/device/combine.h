#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/numbers.h"
#include "gemmate/collectives.h"

// How the ranks' values are reduced, with the same bits on every device.
namespace gemmate {

/// result = the reduction of `terms` arrays, in order. `result` may be `own`.
struct CombineOp {
  Element element = Element::f32;
  Reduction reduction = Reduction::sum;
  std::int64_t count = 0;
  int terms = 0;
  const std::byte* first = nullptr;  ///< term i is at first + i * pitch, except `own_term`
  std::int64_t pitch = 0;
  int own_term = 0;
  const std::byte* own = nullptr;
  std::byte* result = nullptr;
};

/// The type in which values of type T are reduced.
template <class T>
using Reduced = std::conditional_t<std::is_class_v<T>, float, T>;

/// One step of a reduction. A NaN wins every comparison.
template <class T>
GEMMATE_HD T reduce_pair(Reduction reduction, T a, T b) {
  // Signed integers must not overflow, and unsigned ones wrap to the same bits.
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  const bool is_nan = b != b;  // NOLINT(misc-redundant-expression)
  if (reduction == Reduction::min) return b < a || is_nan ? b : a;
  if (reduction == Reduction::max) return b > a || is_nan ? b : a;
  if (reduction == Reduction::product) return static_cast<T>(Wide(a) * Wide(b));
  return static_cast<T>(Wide(a) + Wide(b));
}

template <class T>
GEMMATE_HD T average_of(T sum, int terms) {
  using Divisor = decltype(sum + terms);  // not T, which may be too narrow for the count
  return static_cast<T>(sum / static_cast<Divisor>(terms));
}

/// Calls `visit` with a value of the element's C++ type.
template <class Visitor>
void visit_element(Element element, Visitor&& visit) {
  switch (element) {
    case Element::f64:
      return visit(double{});
    case Element::f32:
      return visit(float{});
    case Element::bf16:
      return visit(BFloat16{});
    case Element::f16:
      return visit(Half{});
    case Element::i8:
      return visit(std::int8_t{});
    case Element::u8:
      return visit(std::uint8_t{});
    case Element::i32:
      return visit(std::int32_t{});
    case Element::u32:
      return visit(std::uint32_t{});
    case Element::i64:
      return visit(std::int64_t{});
    case Element::u64:
      return visit(std::uint64_t{});
  }
}

inline Element element_of(DType type) { return parse_element(name_of(type)); }

}  // namespace gemmate
