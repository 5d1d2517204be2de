#include "bench/shared_matrix.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/text.h"
#include "gemmate/error.h"

namespace gemmate {

SharedMatrix::SharedMatrix(DType type, std::int64_t rows, std::int64_t cols) {
  const std::int64_t bytes = rows * cols * size_of(type);
  const int file = memfd_create("gemmate", MFD_CLOEXEC);
  void* data = file >= 0 && ftruncate(file, bytes) == 0
                   ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                   : MAP_FAILED;
  if (data == MAP_FAILED) {
    const std::string cause = std::generic_category().message(errno);
    if (file >= 0) close(file);
    throw RunError(concat("cannot make room for a matrix: ", cause));
  }
  mapping_ = {static_cast<std::byte*>(data), [=](std::byte* start) {
                munmap(start, bytes);
                close(file);
              }};
  block_ = {{data, type, rows, cols, cols, 1}, 0, 0, concat("/proc/", getpid(), "/fd/", file)};
}

}  // namespace gemmate
