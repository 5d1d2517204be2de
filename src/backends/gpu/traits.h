#pragma once

#include <cstdint>

namespace gemmate::gpu {

/// Multiply-adds a cycle on one multiprocessor, as measured on an NVIDIA GPU with matrix cores.
struct CoreRates {
  double f64 = 0;
  double f32 = 0;  ///< on the plain cores; the others are those of mma.sync
  double f16 = 0;  ///< with sums in f32
  double int8 = 0;
};

/// What planning needs to know of one GPU, and of the code that was built for it.
struct GpuTraits {
  int index = 0;
  int opening = 0;  ///< new each time that a GPU is opened, since it may have been reset
  int multiprocessors = 1;
  int wave_lanes = 32;
  int shared_bytes = 0;       ///< the most that one block may use
  int shared_percent = -1;    ///< of a multiprocessor's shared memory, if it is held down
  bool early_launch = false;  ///< a kernel may start before the last one ends
  bool matrix_cores = false;
  bool fast_f64 = false;  ///< the matrix cores do f64 about as fast as the plain cores do f32
  bool hopper = false;
  std::int64_t memory_bytes = 0;
  double memory_bytes_per_cycle = 10.2;  ///< for each multiprocessor; this is an H100's
  CoreRates rates;
};

}  // namespace gemmate::gpu
