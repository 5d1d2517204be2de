#include "core/host.h"

#include <omp.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>

#include "core/numbers.h"
#include "core/text.h"

namespace gemmate {
namespace {

namespace fs = std::filesystem;

// This process's cgroup (v2) and its ancestors, each of which may set a limit.
std::vector<fs::path> control_groups() {
  std::vector<fs::path> groups = {"/sys/fs/cgroup"};
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const fs::path& part : fs::path(line.substr(4))) groups.push_back(groups.back() / part);
  }
  return groups;
}

cpu_set_t cpus_of_place(int place) {
  std::vector<int> cpus(omp_get_place_num_procs(place));
  omp_get_place_proc_ids(place, cpus.data());
  cpu_set_t mask{};
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  return mask;
}

}  // namespace

std::optional<std::int64_t> read_number(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && word != key && file >> word;) {
  }
  std::int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

cpu_set_t allowed_cpus() {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof(mask), &mask);
  if (omp_get_proc_bind() == omp_proc_bind_false) return mask;
  // Any other mask is the program's own choice.
  const cpu_set_t bound = cpus_of_place(std::max(omp_get_place_num(), 0));
  if (!CPU_EQUAL(&mask, &bound)) return mask;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const cpu_set_t cpus = cpus_of_place(place);
    CPU_OR(&mask, &mask, &cpus);
  }
  return mask;
}

std::vector<std::vector<int>> allowed_cores() {
  const cpu_set_t mask = allowed_cpus();
  if (CPU_COUNT(&mask) == 0) return {{0}};
  std::map<std::int64_t, std::vector<int>> by_first_sibling;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &mask)) continue;
    const auto path = concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list");
    by_first_sibling[read_number(path).value_or(cpu)].push_back(cpu);
  }
  std::vector<std::vector<int>> cores;
  cores.reserve(by_first_sibling.size());
  for (auto& [first, siblings] : by_first_sibling) cores.push_back(std::move(siblings));
  return cores;
}

int cpu_quota() {
  std::int64_t cores = std::numeric_limits<int>::max();
  for (const fs::path& group : control_groups()) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period) {
      cores = std::min(cores, ceil_div(quota, period));
    }
  }
  return static_cast<int>(cores);
}

int default_thread_count() {
  const int usable = std::min(static_cast<int>(allowed_cores().size()), cpu_quota());
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const int wanted = setting != nullptr ? std::atoi(setting) : 0;
  return wanted > 0 ? std::min(wanted, usable) : usable;
}

std::int64_t total_host_memory() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

std::int64_t available_host_memory() {
  std::int64_t bytes =
      1024 * read_number("/proc/meminfo", "MemAvailable:").value_or(total_host_memory() / 1024);
  for (const fs::path& group : control_groups()) {
    if (const auto limit = read_number(group / "memory.max")) {
      bytes = std::min(bytes, *limit - read_number(group / "memory.stat", "anon").value_or(0));
    }
  }
  for (const auto& [resource, used] : {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    const std::int64_t mapped = 1024 * read_number("/proc/self/status", used).value_or(0);
    bytes = std::min(bytes, static_cast<std::int64_t>(limit.rlim_cur) - mapped);
  }
  return std::max<std::int64_t>(bytes, 0);
}

}  // namespace gemmate
