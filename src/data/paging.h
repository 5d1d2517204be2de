#pragma once

#include <cstdint>
#include <span>

#include "gemmate/matrix.h"

// Samples that are mapped from a file too large to stay in memory.
namespace gemmate {

bool outgrows_memory(ConstMatrixView features);

/// Asks the disk for these rows, all at once. Left to page faults, it would be asked for one at a
/// time, each with the 128 KiB or more around it.
void request_rows(ConstMatrixView features, std::span<const std::int64_t> rows);

}  // namespace gemmate
