#include "gemmate/train_bench.h"

#include <nanobind/stl/function.h>

#include "bindings.h"

namespace gemmate::python {

void bind_train_bench(nb::module_& module) {
  nb::class_<Workload>(module, "Workload")
      .def_ro("data", &Workload::data)
      .def_ro("start", &Workload::start);

  nb::class_<StepTimes>(module, "StepTimes")
      .def_ro("samples_s", &StepTimes::samples_s)
      .def_ro("warm_up_steps", &StepTimes::warm_up_steps)
      .def_ro("first_loss", &StepTimes::first_loss)
      .def_ro("ranks", &StepTimes::ranks);

  nb::class_<SyncTimes>(module, "SyncTimes")
      .def_ro("bytes", &SyncTimes::bytes)
      .def_ro("route", &SyncTimes::route)
      .def_ro("samples_s", &SyncTimes::samples_s);

  module.def("describe_ranks", &describe_ranks, "job"_a, "placement"_a, WithoutGil());
  module.def("prepare_workload", &prepare_workload, "job"_a, "data"_a, "config"_a, WithoutGil());
  module.def("first_losses", &first_losses, "job"_a, "workload"_a, "config"_a, "steps"_a,
             WithoutGil());
  module.def("time_steps", &time_steps, "job"_a, "workload"_a, "config"_a, "seconds"_a,
             WithoutGil());
  module.def("learn_by_epochs", &learn_by_epochs, "job"_a, "workload"_a, "config"_a, "report"_a,
             WithoutGil());
  module.def("time_loader", &time_loader, "workload"_a, "config"_a, "seconds"_a, WithoutGil());
  module.def("time_sync", &time_sync, "job"_a, "workload"_a, "config"_a, "seconds"_a, WithoutGil());
}

}  // namespace gemmate::python
