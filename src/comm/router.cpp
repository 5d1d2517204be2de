#include "comm/router.h"

#include <array>
#include <bit>
#include <numeric>

#include "comm/ccl_carrier.h"
#include "comm/pipeline.h"
#include "core/clock.h"
#include "core/numbers.h"
#include "core/span.h"

namespace gemmate {

Router::Router(Communicator& comm, const Seat& seat)
    : comm_(comm),
      seat_(seat),
      survey_(comm, seat),
      ring_(comm, seat, seat.route == Route::automatic || seat.route == Route::staged) {
  std::vector<int> all(comm.size());
  std::iota(all.begin(), all.end(), 0);
  set_group(all);
}

Router::~Router() = default;

void Router::set_group(const std::vector<int>& ranks) {
  group_.ranks = ranks;
  group_.me = group_.member(comm_.rank());
  choices_ = &choices_by_group_[ranks];
}

Carrier& Router::carrier(Route route) {
  if (route == Route::ccl) {
    if (!ccl_) ccl_ = std::make_unique<CclCarrier>(comm_, seat_);
    return *ccl_;
  }
  const bool staged = route == Route::staged;
  std::unique_ptr<Carrier>& pipeline = staged ? staged_ : direct_;
  if (!pipeline) {
    pipeline =
        std::make_unique<Pipeline>(comm_, seat_, staged ? &ring_ : nullptr, survey_.has_gpu());
  }
  return *pipeline;
}

std::vector<Route> Router::routes_worth_trying() {
  // CPU ranks that share no window do the same on both routes.
  const std::vector<bool> has_gpu = survey_.has_gpu();
  const bool stages = std::ranges::any_of(
      group_.ranks, [&](int rank) { return has_gpu[rank] || ring_.in_window(rank); });
  std::vector<Route> routes = {Route::staged};
  if (stages && obstacle(Route::direct).empty()) routes.push_back(Route::direct);
  if (obstacle(Route::ccl).empty()) {
    carrier(Route::ccl);
    if (ccl_->connect(group_).empty()) routes.push_back(Route::ccl);
  }
  return routes;
}

Router::CallClass Router::class_of(const Collective& call) const {
  const auto bytes = static_cast<std::uint64_t>(whole_bytes(call, group_.size()));
  return {call.kind, call.element, std::bit_width(bytes)};
}

Route Router::choose(const Collective& call, Route wanted) {
  if (wanted != Route::automatic) {
    std::string why = obstacle(wanted);
    if (why.empty()) carrier(wanted);
    if (why.empty() && wanted == Route::ccl) why = ccl_->connect(group_);
    if (!why.empty()) refuse_route(wanted, why);
    return wanted;
  }
  if (choices_->routes.empty()) choices_->routes = routes_worth_trying();
  if (choices_->routes.size() == 1 || call.count == 0) return Route::staged;
  RouteChooser& chooser =
      choices_->choosers.try_emplace(class_of(call), comm_, group_.ranks).first->second;
  if (chooser.is_stale()) measure(chooser, call);
  return chooser.route();
}

// Trials run in place on zeros of our own, since the caller's buffers may not be ready.
void Router::measure(RouteChooser& chooser, Collective call) {
  const Span span("choose a route");
  constexpr std::int64_t most_bytes = 64 << 20;  // by then, each route has reached its full speed
  call.count = std::min(call.count, most_bytes / (whole_bytes(call, group_.size()) / call.count));
  const std::int64_t bytes = whole_bytes(call, group_.size()) + Collective::padding_bytes;
  const Buffer zeros = seat_.device->allocate(bytes);
  const std::unique_ptr<Stream> stream = seat_.device->create_stream();
  stream->fill_bytes(zeros.get(), 0, bytes);
  stream->synchronize();
  const std::int64_t count = call.count;
  chooser.measure(choices_->routes, [&](Route route, int shrink) {
    call.count = ceil_div(count, shrink);
    std::byte* const my_block = zeros.get() + group_.me * call.count * size_of(call.element);
    call.send = call.kind == Collective::Kind::all_gather ? my_block : zeros.get();
    call.receive = call.kind == Collective::Kind::reduce_scatter ? my_block : zeros.get();
    const double start = now_seconds();
    enqueue(call, route, nullptr, nullptr);
    finish();
    return now_seconds() - start;
  });
}

void Router::start(const Collective& call, Route route, Event* ready) {
  const auto found = choices_->choosers.find(class_of(call));
  const bool chosen = found != choices_->choosers.end() && found->second.route() == route;
  enqueue(call, route, ready, chosen ? &found->second : nullptr);
}

void Router::enqueue(Collective call, Route route, Event* ready, RouteChooser* chooser) {
  call.root = group_.member(call.root);
  queue_.push_back({call, carrier(route), ready, chooser});
}

int Router::advance() {
  for (; !queue_.empty(); queue_.pop_front()) {
    Queued& next = queue_.front();
    if (next.started_at == 0) {
      if (next.ready != nullptr && !next.ready->reached()) return comm_.rank();
      next.started_at = now_seconds();
      next.carrier.start(next.call, group_);
      comm_.note_progress();
    }
    if (const int rank = next.carrier.advance(); rank != Communicator::nobody) return rank;
    if (next.chooser != nullptr) next.chooser->observe(now_seconds() - next.started_at);
  }
  return Communicator::nobody;
}

void Router::finish() {
  std::int64_t bytes = 0;
  for (const Queued& queued : queue_) bytes += whole_bytes(queued.call, group_.size());
  try {
    comm_.wait_until([this] { return advance(); }, bytes);
  } catch (...) {
    // NCCL's kernel would wait for ever, and so would whoever frees the device's memory next.
    queue_.clear();
    ccl_.reset();
    throw;
  }
}

Route Router::run(const Collective& call, Route wanted, Event* ready) {
  constexpr std::array names = {"all-reduce", "reduce-scatter", "all-gather", "broadcast"};
  const Span span(names.at(static_cast<int>(call.kind)));
  const Route route = choose(call, wanted);
  start(call, route, ready);
  finish();
  return route;
}

void Router::close() {
  comm_.barrier();
  if (ccl_) ccl_->close();
  ring_.close();
}

}  // namespace gemmate
