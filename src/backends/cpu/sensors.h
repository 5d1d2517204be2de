#pragma once

#include "device/sensors.h"

namespace gemmate::cpu {

/// The whole host's, from Linux's counters. Rates are means since the reading before.
Sensors open_sensors();

}  // namespace gemmate::cpu
