#pragma once

#include "backends/gpu/vendor.h"
#include "core/span.h"
#include "device/sensors.h"

// What a vendor offers for watching a GPU. Each vendor's folder defines these.
namespace gemmate::gpu {

inline SensorReading no_reading() { return {}; }

Sensors open_sensors(const DeviceProperties& properties);
RangeMarker find_range_marker();

}  // namespace gemmate::gpu
