// Sensors from NVML, which comes with the driver and loads on first use, and NVTX's ranges.

#include "backends/gpu/instruments.h"

#include "backends/gpu/launcher.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace gemmate::gpu {
namespace {

// Few toolkits are installed with nvml.h. NVML renames a function if it changes these layouts.
struct Utilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};
struct Memory {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};
constexpr int multiprocessor_clock = 1;
constexpr int memory_clock = 2;

template <class... Arguments>
bool nvml(const char* name, Arguments... arguments) {
  void* function = find_function("libnvidia-ml.so.1", name);
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

SensorReading read_sensors(void* gpu) {
  SensorReading reading;
  if (Utilization rates{}; nvml("nvmlDeviceGetUtilizationRates", gpu, &rates)) {
    reading.utilization = rates.gpu_percent / 100.0;
  }
  if (Memory memory{}; nvml("nvmlDeviceGetMemoryInfo", gpu, &memory)) {
    reading.memory_used_bytes = static_cast<double>(memory.used);
  }
  unsigned value = 0;
  if (nvml("nvmlDeviceGetPowerUsage", gpu, &value)) reading.power_watts = value / 1000.0;
  if (nvml("nvmlDeviceGetClockInfo", gpu, multiprocessor_clock, &value)) reading.clock_mhz = value;
  if (nvml("nvmlDeviceGetClockInfo", gpu, memory_clock, &value)) reading.memory_clock_mhz = value;
  return reading;
}

}  // namespace

Sensors open_sensors(const DeviceProperties& properties) {
  static const bool started = nvml("nvmlInit_v2");
  void* gpu = nullptr;
  if (!started || !nvml("nvmlDeviceGetHandleByUUID", uuid_of(properties).c_str(), &gpu)) {
    return no_reading;
  }
  return [gpu] { return read_sensors(gpu); };
}

RangeMarker find_range_marker() {
#if __has_include(<nvtx3/nvToolsExt.h>)
  return {[](const char* name) { nvtxRangePushA(name); }, [] { nvtxRangePop(); }};
#else
  return {};
#endif
}

}  // namespace gemmate::gpu
