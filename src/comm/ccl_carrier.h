#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "comm/carrier.h"
#include "comm/placement.h"
#include "device/vendor_collectives.h"

namespace gemmate {

/// Whether GEMMATE_CCL_LOOPBACK=1 lets ranks that share a GPU use the ccl route.
bool ccl_loopback_allowed();

/// The ccl route, with one of the library's communicators for each group.
class CclCarrier final : public Carrier {
 public:
  /// The seat's device has the library.
  CclCarrier(Communicator& comm, const Seat& seat);

  /// Collective over the group, the first time. Returns why it failed, the same on all members, or
  /// nothing.
  const std::string& connect(const Group& group);

  void start(const Collective& call, const Group& group) override;
  int advance() override;

  /// For all ranks that have connected.
  void close();

 private:
  struct Connection {
    std::unique_ptr<VendorGroup> library;
    std::string failure;
    std::set<std::string> kinds_of_call;
  };

  std::string first_failure(const Group& group, const std::function<void()>& local);

  Communicator& comm_;
  VendorLibrary& library_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Event> done_;
  std::map<std::vector<int>, Connection> connections_;
  Connection* current_ = nullptr;
  int next_rank_ = 0;
};

}  // namespace gemmate
