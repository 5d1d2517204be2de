#include "backends/cpu/sensors.h"

#include <fstream>
#include <vector>

#include "core/clock.h"
#include "core/host.h"
#include "core/text.h"

namespace gemmate::cpu {
namespace {

struct Counters {
  double seconds = now_seconds();
  double busy_ticks = 0;
  double all_ticks = 0;
  std::vector<std::int64_t> microjoules;  ///< for each socket; most systems show them to root only
};

Counters read_counters() {
  Counters counters;
  std::ifstream stat("/proc/stat");
  std::string label;
  stat >> label;
  // user, nice, system, idle, iowait, irq, softirq, steal
  double ticks = 0;
  for (int column = 0; column < 8 && stat >> ticks; ++column) {
    counters.all_ticks += ticks;
    if (column != 3 && column != 4) counters.busy_ticks += ticks;
  }
  for (int zone = 0;; ++zone) {
    const std::string folder = concat("/sys/class/powercap/intel-rapl:", zone);
    std::string name;
    if (!(std::ifstream(folder + "/name") >> name)) return counters;
    if (!name.starts_with("package")) continue;  // a laptop's "psys" includes its package
    if (const auto energy = read_number(folder + "/energy_uj")) {
      counters.microjoules.push_back(*energy);
    }
  }
}

std::optional<double> mean_watts(const Counters& before, const Counters& now) {
  if (now.microjoules.empty() || now.microjoules.size() != before.microjoules.size()) return {};
  std::int64_t spent = 0;
  for (std::size_t socket = 0; socket < now.microjoules.size(); ++socket) {
    if (now.microjoules[socket] < before.microjoules[socket]) return {};  // the counter wrapped
    spent += now.microjoules[socket] - before.microjoules[socket];
  }
  return static_cast<double>(spent) * 1e-6 / (now.seconds - before.seconds);
}

/// Virtual machines have no cpufreq, and give a fixed figure in /proc/cpuinfo, which is slow.
std::optional<double> nominal_mhz() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("cpu MHz")) return std::atof(line.substr(line.find(':') + 1).c_str());
  }
  return {};
}

}  // namespace

Sensors open_sensors() {
  const std::string clock_file =
      concat("/sys/devices/system/cpu/cpu", allowed_cores()[0][0], "/cpufreq/scaling_cur_freq");
  const std::optional<double> fixed_mhz = read_number(clock_file) ? std::nullopt : nominal_mhz();
  return [=, before = read_counters()]() mutable {
    const Counters now = read_counters();
    SensorReading reading{.power_watts = mean_watts(before, now), .clock_mhz = fixed_mhz};
    if (const double ticks = now.all_ticks - before.all_ticks; ticks > 0) {
      reading.utilization = std::min((now.busy_ticks - before.busy_ticks) / ticks, 1.0);
    }
    if (const auto kilobytes = read_number("/proc/meminfo", "MemAvailable:")) {
      reading.memory_used_bytes = static_cast<double>(total_host_memory() - 1024 * *kilobytes);
    }
    if (const auto khz = read_number(clock_file))
      reading.clock_mhz = static_cast<double>(*khz) / 1e3;
    before = now;
    return reading;
  };
}

}  // namespace gemmate::cpu
