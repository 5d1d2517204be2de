#include "data/paging.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/host.h"

namespace gemmate {

bool outgrows_memory(ConstMatrixView features) {
  // Asking what is free reads several files, so small data skips that.
  constexpr std::int64_t small = 64 << 20;
  const std::int64_t bytes = features.rows * features.row_stride * size_of(features.type);
  return bytes > small && bytes > available_host_memory();
}

void request_rows(ConstMatrixView features, std::span<const std::int64_t> rows) {
  const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto row_bytes = static_cast<std::size_t>(features.cols * size_of(features.type));
  for (const std::int64_t row : rows) {
    auto* start = static_cast<std::byte*>(const_cast<void*>(features.block(row, 0, 1, 1).data));
    const std::uintptr_t into_page = reinterpret_cast<std::uintptr_t>(start) % page;
    madvise(start - into_page, into_page + row_bytes, MADV_WILLNEED);
  }
}

}  // namespace gemmate
