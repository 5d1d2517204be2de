#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "device/device.h"
#include "gemmate/job.h"

namespace gemmate {

/// What one rank computes with.
struct Seat {
  std::unique_ptr<Device> device;
  int threads = 1;
  std::string kernel;
  Route route = Route::automatic;
  std::vector<int> host_of_rank;  ///< for each rank, the lowest rank on its host
  int ranks_on_host = 1;          ///< they share its memory
  int ranks_on_device = 1;
};

/// Collective. Checks that ranks run one version, gives ranks on a host different GPUs and cores,
/// opens the device, and checks that the kernel takes `precision`. Errors reach every rank.
Seat take_seat(Communicator& comm, const Placement& placement, Precision precision);

/// Collective. Fills in who and where this rank is, and returns every rank's report.
std::vector<RankReport> gather_reports(Communicator& comm, const Seat& seat, RankReport mine);

}  // namespace gemmate
