#include "bindings.h"
#include "gemmate/contention.h"
#include "gemmate/monitoring.h"

namespace gemmate::python {

void bind_measuring(nb::module_& module) {
  using KeepsJob = nb::keep_alive<1, 2>;

  nb::enum_<Contention>(module, "Contention")
      .value("none", Contention::none)
      .value("low", Contention::low)
      .value("medium", Contention::medium)
      .value("high", Contention::high);
  module.def("parse_contention", &parse_contention, "name"_a);

  nb::class_<StressorReport>(module, "StressorReport")
      .def_ro("host", &StressorReport::host)
      .def_ro("device", &StressorReport::device)
      .def_ro("ranks", &StressorReport::ranks)
      .def_ro("level", &StressorReport::level)
      .def_ro("size", &StressorReport::size)
      .def_ro("kernel", &StressorReport::kernel)
      .def_ro("threads", &StressorReport::threads)
      .def_ro("pid", &StressorReport::pid)
      .def_ro("seconds", &StressorReport::seconds)
      .def_ro("gflops", &StressorReport::gflops);

  nb::class_<Stressors>(module, "Stressors")
      .def(nb::init<Job&, const Placement&, const std::vector<Contention>&>(), "job"_a,
           "placement"_a, "levels"_a, KeepsJob(), WithoutGil())
      .def("reports", &Stressors::reports)
      .def("stop", &Stressors::stop, WithoutGil());

  nb::class_<UtilizationLog>(module, "UtilizationLog")
      .def(nb::init<Job&, const Placement&, double>(), "job"_a, "placement"_a, "interval_s"_a = 0.1,
           KeepsJob(), WithoutGil())
      .def("seconds", &UtilizationLog::seconds)
      .def("own_csv", &UtilizationLog::own_csv)
      .def("finish", &UtilizationLog::finish, WithoutGil());

  nb::class_<Phase>(module, "Phase")
      .def_ro("rank", &Phase::rank)
      .def_ro("track", &Phase::track)
      .def_ro("name", &Phase::name)
      .def_ro("seconds", &Phase::seconds)
      .def_ro("count", &Phase::count);

  nb::class_<HostClock>(module, "HostClock")
      .def_ro("host", &HostClock::host)
      .def_ro("offset_s", &HostClock::offset_s)
      .def_ro("uncertainty_s", &HostClock::uncertainty_s);

  nb::class_<ProfileResult>(module, "ProfileResult")
      .def_ro("seconds", &ProfileResult::seconds)
      .def_ro("phases", &ProfileResult::phases)
      .def_ro("clocks", &ProfileResult::clocks)
      .def_ro("trace_is_cut", &ProfileResult::trace_is_cut);

  nb::class_<Profiler>(module, "Profiler")
      .def(nb::init<Job&, const Placement&>(), "job"_a, "placement"_a, KeepsJob(), WithoutGil())
      .def(
          "finish",
          [](Profiler& self, const std::filesystem::path& path) { return self.finish(path); },
          "trace_path"_a, WithoutGil());
}

}  // namespace gemmate::python
