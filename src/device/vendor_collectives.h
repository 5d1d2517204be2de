#pragma once

#include <memory>
#include <string>

#include "device/stream.h"
#include "gemmate/collectives.h"

// NCCL or RCCL, as a GPU's back end offers it.
namespace gemmate {

/// One communicator. Destroying it without close() abandons whatever is under way.
class VendorGroup : public Interface {
 public:
  /// The call's root counts the group's members.
  virtual void enqueue(const Collective& call, Stream& stream) = 0;
  /// Throws RunError if the library has met an error in the background.
  virtual void check_health() = 0;
  virtual void close() = 0;
};

class VendorLibrary : public Interface {
 public:
  static constexpr std::size_t id_bytes = 128;

  /// One member makes the id, and all join with it.
  virtual std::string new_id() = 0;
  virtual std::unique_ptr<VendorGroup> join(const std::string& id, int members, int member) = 0;
};

}  // namespace gemmate
