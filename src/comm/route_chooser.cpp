#include "comm/route_chooser.h"

#include <algorithm>
#include <limits>

#include "comm/packing.h"
#include "core/clock.h"
#include "device/timing.h"

namespace gemmate {
namespace {

constexpr double change = 2;     // a call that gets this much slower or faster means another load
constexpr double hopeless = 2;   // a route that is this much slower gets no second race
constexpr double race_s = 4e-3;  // for each route
constexpr double slow_call_s = 0.05;  // noise is small beside it, so one sample will do
// Measuring takes at most these parts of the time.
constexpr double after_a_change = 0.1;
constexpr double routinely = 0.01;

}  // namespace

// A review costs a message, which short calls would feel.
int RouteChooser::calls_between_reviews(double call_s) {
  return static_cast<int>(std::clamp<double>(2e-3 / call_s, 3, most_calls_between_reviews));
}

std::vector<std::vector<double>> RouteChooser::pool(const std::vector<double>& mine) {
  std::vector<std::vector<double>> all;
  for (const std::string& bytes : comm_.all_gather_in(group_, pack_all(mine))) {
    unpack_all(bytes, all.emplace_back());
  }
  return all;
}

bool RouteChooser::is_stale() {
  if (route_ == Route::automatic) return true;
  if (--calls_to_review_ > 0) return false;
  const double mine_s = recent_s_.empty() ? usual_s_ : median(recent_s_);
  recent_s_.clear();
  const auto all = pool({mine_s, measuring_s_ / (now_seconds() - measured_at_)});
  // The rank that comes last waits for no other, so its time is the call's own.
  double call_s = std::numeric_limits<double>::infinity();
  for (const std::vector<double>& member : all) call_s = std::min(call_s, member[0]);
  const double part_spent = all.front()[1];

  calls_to_review_ = calls_between_reviews(call_s);
  if (usual_s_ == 0) usual_s_ = call_s;
  const bool changed = call_s > change * usual_s_ || usual_s_ > change * call_s;
  return part_spent < (changed ? after_a_change : routinely);
}

std::vector<double> RouteChooser::race(const std::vector<Route>& routes, const Trial& trial,
                                       int laps) {
  std::vector<double> medians;
  for (const Route route : routes) {
    // The first call warms the caches, and brings the ranks together.
    const bool slow = pool({trial(route)}).front().front() > slow_call_s;
    std::vector<double> samples(slow ? 1 : laps);
    for (double& seconds : samples) seconds = trial(route);
    medians.push_back(median(samples));
  }
  for (const std::vector<double>& member : pool(medians)) {
    for (std::size_t i = 0; i < routes.size(); ++i) medians[i] = std::max(medians[i], member[i]);
  }
  return medians;
}

void RouteChooser::measure(const std::vector<Route>& routes, const Trial& trial) {
  const double start = now_seconds();
  std::vector<double> seconds = race(routes, trial, 3);
  const double best_s = std::ranges::min(seconds);
  std::vector<Route> finalists;
  for (std::size_t i = 0; i < routes.size(); ++i) {
    if (seconds[i] <= hopeless * best_s) finalists.push_back(routes[i]);
  }
  route_ = finalists.front();
  if (finalists.size() > 1) {
    seconds = race(finalists, trial, static_cast<int>(std::clamp(race_s / best_s, 5.0, 100.0)));
    route_ = finalists[std::ranges::min_element(seconds) - seconds.begin()];
  }
  calls_to_review_ = calls_between_reviews(best_s);
  recent_s_.clear();
  usual_s_ = 0;
  measured_at_ = now_seconds();
  measuring_s_ = measured_at_ - start;
}

}  // namespace gemmate
