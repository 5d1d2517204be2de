#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <sstream>

#include "bench/stress/stress_plan.h"
#include "bench/stress/stressor_process.h"
#include "comm/placement.h"
#include "comm/transport/packing.h"
#include "core/host.h"
#include "gemmate/contention.h"

namespace gemmate {
namespace {

/// Holds all threads of this process to some of its cores, for as long as it lives.
class CoreLimit {
 public:
  /// With no cores, it does nothing.
  explicit CoreLimit(const std::vector<int>& cores) : limits_(!cores.empty()) {
    if (!limits_) return;
    before_ = allowed_cpus();
    cpu_set_t mask{};
    for (const std::vector<int>& siblings : allowed_cores()) {
      if (std::ranges::count(cores, siblings.front()) == 0) continue;
      for (const int cpu : siblings) CPU_SET(cpu, &mask);
    }
    move_threads(mask);
  }
  CoreLimit(const CoreLimit&) = delete;
  CoreLimit& operator=(const CoreLimit&) = delete;
  ~CoreLimit() {
    if (limits_) move_threads(before_);
  }

 private:
  static void move_threads(const cpu_set_t& mask) {
    std::error_code ignored;
    for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
      sched_setaffinity(std::atoi(thread.path().filename().c_str()), sizeof(mask), &mask);
    }
  }

  bool limits_;
  cpu_set_t before_{};
};

}  // namespace

struct Stressors::State {
  Communicator& comm;
  std::optional<CoreLimit> limit;
  std::optional<StressorProcess> process;
  StressorReport mine;
  std::vector<StressorReport> all;

  void start(const PlannedStressor& planned, const DeviceInfo& device) {
    mine = {.host = host_name(),
            .device = device.label(),
            .ranks = planned.ranks,
            .level = planned.level,
            .size = loop_of(planned.level).size,
            .threads = std::clamp(static_cast<int>(planned.cores.size()), 1, cpu_quota())};
    const CoreLimit inherited(planned.cores);
    process.emplace(
        std::vector{mine.device, std::string(name_of(mine.level)), std::to_string(mine.threads)});
    mine.pid = process->pid();
    mine.kernel = process->expect("ready", comm.timeout_s() / 2);
  }

  void gather_reports() {
    using R = StressorReport;
    all = all_gather_fields(comm, mine, &R::host, &R::device, &R::ranks, &R::level, &R::size,
                            &R::kernel, &R::threads, &R::pid, &R::seconds, &R::gflops);
    std::erase_if(all, [](const R& report) { return report.ranks.empty(); });
  }
};

Stressors::Stressors(Job& job, const Placement& placement, const std::vector<Contention>& levels)
    : state_(new State{job.communicator()}) {
  Communicator& comm = state_->comm;
  const Place place = choose_place(comm, placement);
  StressRequest mine{.host = host_name(), .gpu = place.info.uuid, .threads = place.threads};
  for (const std::vector<int>& core : allowed_cores()) mine.cores.push_back(core.front());
  comm.together([&] { mine.level = value_for_rank(levels, comm, "--contend"); });
  using R = StressRequest;
  const StressPlan plan = plan_stress(
      all_gather_fields(comm, mine, &R::host, &R::gpu, &R::cores, &R::threads, &R::level));

  comm.together([&] {
    for (const PlannedStressor& planned : plan.stressors) {
      if (planned.ranks.front() == comm.rank()) state_->start(planned, place.info);
    }
    state_->limit.emplace(plan.cores_of_rank[comm.rank()]);
  });
  state_->gather_reports();
}

Stressors::~Stressors() = default;

const std::vector<StressorReport>& Stressors::reports() const { return state_->all; }

std::vector<StressorReport> Stressors::stop() {
  State& state = *state_;
  state.comm.barrier();  // other ranks may still be at work on this device
  state.limit.reset();
  state.comm.together([&] {
    if (!state.process) return;
    state.process->end_input();
    std::istringstream(state.process->expect("done", state.comm.timeout_s() / 2)) >>
        state.mine.seconds >> state.mine.gflops;
    state.process.reset();
  });
  state.gather_reports();
  return state.all;
}

}  // namespace gemmate
