#include "comm/ordered_sum.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace gemmate {
namespace {

using Terms = std::span<const std::byte* const>;
using Targets = std::span<std::byte* const>;

// A block's sums stay in registers, so that all arrays stream through memory together.
constexpr std::int64_t block = 64;
constexpr std::int64_t prefetch_bytes = 2048;  // the hardware's own stops at the end of each page

template <class T>
[[gnu::always_inline]] inline void combine_block(Reduction reduction, Terms terms, Targets targets,
                                                 std::int64_t at, std::int64_t length) {
  std::array<Reduced<T>, block> values;
  const T* first = reinterpret_cast<const T*>(terms.front()) + at;
  for (std::int64_t i = 0; i < length; ++i) values[i] = number_cast<Reduced<T>>(first[i]);
  for (const std::byte* bytes : terms.subspan(1)) {
    const T* term = reinterpret_cast<const T*>(bytes) + at;
    for (std::int64_t i = 0; i < length; ++i) {
      values[i] = reduce_pair(reduction, values[i], number_cast<Reduced<T>>(term[i]));
    }
  }
  if (reduction == Reduction::average) {
    for (std::int64_t i = 0; i < length; ++i) {
      values[i] = average_of(values[i], static_cast<int>(terms.size()));
    }
  }
  for (std::byte* bytes : targets) {
    T* target = reinterpret_cast<T*>(bytes) + at;
    for (std::int64_t i = 0; i < length; ++i) target[i] = number_cast<T>(values[i]);
  }
}

template <class T>
[[gnu::always_inline]] inline void add_blocks(Terms terms, Targets targets, std::int64_t first,
                                              std::int64_t end) {
  constexpr std::int64_t size = sizeof(T);
  for (std::int64_t at = first; at < end; at += block) {
    if ((end - at - block) * size >= prefetch_bytes) {
      for (const std::byte* term : terms) {
        for (std::int64_t line = 0; line < block * size; line += 64) {
          __builtin_prefetch(term + at * size + prefetch_bytes + line);
        }
      }
    }
    combine_block<T>(Reduction::sum, terms, targets, at, block);
  }
}

// Floating-point sums carry gradients, so they alone get a version for each instruction set.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
[[gnu::target_clones("avx512f", "avx2", "default")]]
#endif
void add_whole_blocks(Element element, Terms terms, Targets targets, std::int64_t first,
                      std::int64_t end) {
  if (element == Element::f64) add_blocks<double>(terms, targets, first, end);
  if (element == Element::f32) add_blocks<float>(terms, targets, first, end);
  if (element == Element::bf16) add_blocks<BFloat16>(terms, targets, first, end);
  if (element == Element::f16) add_blocks<Half>(terms, targets, first, end);
}

}  // namespace

void combine_on_host(Element element, Reduction reduction, Terms terms, Targets targets,
                     std::int64_t first, std::int64_t count) {
  if (terms.size() == 1) {
    const std::int64_t size = size_of(element);
    for (std::byte* target : targets) {
      if (target == terms[0]) continue;
      std::memcpy(target + first * size, terms[0] + first * size, count * size);
    }
    return;
  }
  const std::int64_t end = first + count;
  if (reduction == Reduction::sum && element <= Element::f16) {
    add_whole_blocks(element, terms, targets, first, end - count % block);
    first = end - count % block;
  }
  visit_element(element, [&]<class T>(T) {
    for (std::int64_t at = first; at < end; at += block) {
      combine_block<T>(reduction, terms, targets, at, std::min(block, end - at));
    }
  });
}

}  // namespace gemmate
