#include "gemmate/bench_scaling.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>

#include "bindings.h"

namespace gemmate::python {

void bind_bench_scaling(nb::module_& module) {
  nb::class_<ScalingOptions>(module, "ScalingOptions")
      .def(nb::init<>())
      .def_rw("shape", &ScalingOptions::shape)
      .def_rw("precision", &ScalingOptions::precision)
      .def_rw("most_threads", &ScalingOptions::most_threads)
      .def_rw("samples", &ScalingOptions::samples);

  nb::class_<ScalingCase>(module, "ScalingCase")
      .def_ro("name", &ScalingCase::name)
      .def_ro("kind", &ScalingCase::kind)
      .def_ro("workload", &ScalingCase::workload)
      .def_ro("workers", &ScalingCase::workers)
      .def_ro("samples_s", &ScalingCase::samples_s)
      .def_ro("median_s", &ScalingCase::median_s)
      .def_ro("gflops", &ScalingCase::gflops)
      .def_ro("speedup", &ScalingCase::speedup)
      .def_ro("efficiency", &ScalingCase::efficiency);

  nb::class_<AmdahlFit>(module, "AmdahlFit")
      .def_ro("kind", &AmdahlFit::kind)
      .def_ro("workload", &AmdahlFit::workload)
      .def_ro("serial_fraction", &AmdahlFit::serial_fraction);

  nb::class_<ScalingResult>(module, "ScalingResult")
      .def_ro("device", &ScalingResult::device)
      .def_ro("cases", &ScalingResult::cases)
      .def_ro("fits", &ScalingResult::fits);

  module.def("usable_cores", &usable_cores);
  module.def("bench_scaling", &bench_scaling, "job"_a, "options"_a, "on_round"_a, WithoutGil());
}

}  // namespace gemmate::python
