#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/placement.h"
#include "gemmate/collectives.h"

namespace gemmate {

/// Runs collectives on a seat's device, one after another, by any route. The ranks of a group make
/// the same calls in the same order.
class Router {
 public:
  /// Collective over the job. Throws InputError on every rank if the seat's route cannot be used.
  Router(Communicator& comm, const Seat& seat);
  ~Router();

  /// The ranks, in rising order and with this one, that later calls cover. At first it is all.
  void set_group(const std::vector<int>& group);

  /// Why the group cannot take `route`, and the mend; empty if it can. The same on all its ranks.
  std::string obstacle(Route route) const;

  /// Collective, while nothing is under way: makes `wanted` ready for the call and returns it, or
  /// for `automatic` the fastest route, which it may measure now. Throws InputError on an obstacle.
  Route choose(const Collective& call, Route wanted);

  /// Queues a call on the route that was chosen for it. Its buffers are not touched before `ready`,
  /// which has been marked, or is null.
  void start(const Collective& call, Route route, Event* ready = nullptr);
  /// Does what can be done now. Returns a rank that it waits for, or Communicator::nobody once the
  /// results of all calls are complete.
  int advance();

  /// Chooses, starts and waits. Returns the route that it took.
  Route run(const Collective& call, Route wanted, Event* ready = nullptr);

  /// The routes that calls have taken, joined by "+".
  std::string routes_taken() const;

  /// Collective over the job. Without it, the shared memory stays until the process ends.
  void close();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gemmate
