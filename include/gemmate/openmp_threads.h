#pragma once

#include <memory>

namespace gemmate {

namespace cpu {
class BorrowedThreads;
}

/// While this lives, the calling thread's products on the CPU run on the program's OpenMP threads.
/// Those spin for milliseconds after each parallel region, and would take half of each core from
/// gemmate's own. Results are the same either way.
///
/// It does nothing on a busy host, in a forked child, before OpenMP 5, or if OpenMP has another
/// number of threads than gemmate's default. Once it has been used, a fork by this thread first
/// ends its OpenMP threads. They start again when they are needed, with new threadprivate data.
class OpenMpThreads {
 public:
  OpenMpThreads();
  OpenMpThreads(const OpenMpThreads&) = delete;
  OpenMpThreads& operator=(const OpenMpThreads&) = delete;
  ~OpenMpThreads();

 private:
  std::unique_ptr<cpu::BorrowedThreads> borrowed_;
};

}  // namespace gemmate
