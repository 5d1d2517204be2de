#include "comm/ccl_carrier.h"

#include <bit>
#include <cstdlib>

#include "comm/packing.h"
#include "core/host.h"
#include "core/text.h"

namespace gemmate {
namespace {

// NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
void pose_as_a_host(const Communicator& comm, const Seat& seat) {
  setenv("NCCL_HOSTID", concat(host_name(), "-", comm.rank()).c_str(), 1);
  if (seat.ranks_on_host < comm.size()) return;
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
}

}  // namespace

bool ccl_loopback_allowed() {
  const char* setting = std::getenv("GEMMATE_CCL_LOOPBACK");
  return setting != nullptr && std::string_view(setting) == "1";
}

CclCarrier::CclCarrier(Communicator& comm, const Seat& seat)
    : comm_(comm),
      library_(*seat.device->vendor_collectives()),
      stream_(seat.device->create_stream()),
      done_(seat.device->create_event()) {
  if (ccl_loopback_allowed()) pose_as_a_host(comm, seat);
}

std::string CclCarrier::first_failure(const Group& group, const std::function<void()>& local) {
  constexpr std::size_t length = 400;
  std::string mine;
  try {
    local();
  } catch (const std::exception& error) {
    mine = concat("rank ", comm_.rank(), ": ", error.what());
  }
  mine.resize(length);
  for (const std::string& failure : comm_.all_gather_in(group.ranks, mine)) {
    if (failure.front() != '\0') return failure.substr(0, failure.find('\0'));
  }
  return {};
}

const std::string& CclCarrier::connect(const Group& group) {
  const auto [entry, is_new] = connections_.try_emplace(group.ranks);
  Connection& connection = entry->second;
  if (!is_new) return connection.failure;
  std::string id(VendorLibrary::id_bytes, '\0');
  connection.failure = first_failure(group, [&] {
    if (group.me == 0) id = library_.new_id();
  });
  if (!connection.failure.empty()) return connection.failure;
  id = comm_.all_gather_in(group.ranks, id).front();
  connection.failure =
      first_failure(group, [&] { connection.library = library_.join(id, group.size(), group.me); });
  if (!connection.failure.empty()) connection.library.reset();
  return connection.failure;
}

void CclCarrier::start(const Collective& call, const Group& group) {
  current_ = &connections_.at(group.ranks);
  next_rank_ = group.ranks[(group.me + 1) % group.size()];
  // The library opens links when a new kind or size of call needs them, and blocks with no timeout
  // meanwhile. So the ranks first show that they are there.
  const auto size_class = std::bit_width(static_cast<std::uint64_t>(call.count));
  if (current_->kinds_of_call.insert(pack_all(call.kind, call.element, size_class)).second) {
    comm_.all_gather_in(group.ranks, {});
  }
  current_->library->enqueue(call, *stream_);
  stream_->mark(*done_);
}

// Which rank is late is not known here. If the wait times out, the roll call finds it.
int CclCarrier::advance() {
  if (done_->reached()) return Communicator::nobody;
  current_->library->check_health();
  return next_rank_;
}

void CclCarrier::close() {
  for (auto& [ranks, connection] : connections_) {
    if (connection.library) connection.library->close();
  }
  connections_.clear();
}

}  // namespace gemmate
