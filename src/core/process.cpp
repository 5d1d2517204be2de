#include "core/process.h"

#include <fstream>
#include <sstream>
#include <string>

namespace gemmate {
namespace {

int forks = 0;  // changes only in a new child, which has one thread

[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

}  // namespace

int fork_depth() { return forks; }

bool may_be_forked() {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  constexpr unsigned forked_without_exec = 0x40;  // PF_FORKNOEXEC
  return flags == 0 || (flags & forked_without_exec) != 0;
}

}  // namespace gemmate
