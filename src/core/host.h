#pragma once

#include <sched.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What this process may use of the machine that it runs on.
namespace gemmate {

/// The number at the start of a file, such as those of /proc, or after the word `key` in it.
std::optional<std::int64_t> read_number(const std::string& path, const std::string& key = {});

std::string host_name();

/// The calling thread's affinity mask. If OMP_PROC_BIND has tied that thread to one of OpenMP's
/// places, it is the mask of all the places.
cpu_set_t allowed_cpus();

/// That mask, as one list of hardware threads for each physical core.
std::vector<std::vector<int>> allowed_cores();

/// The container's CPU quota in cores, rounded up; very large if there is none.
int cpu_quota();

/// One thread for each allowed core, within the quota and OMP_NUM_THREADS.
int default_thread_count();

/// Memory that can be had without swapping, within the container's and the process's limits.
std::int64_t available_host_memory();

std::int64_t total_host_memory();

}  // namespace gemmate
