#include "gemmate/bench.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>

#include "bindings.h"

namespace gemmate::python {

void bind_bench(nb::module_& module) {
  nb::class_<GemmBenchOptions>(module, "GemmBenchOptions")
      .def(nb::init<>())
      .def_rw("device", &GemmBenchOptions::device)
      .def_rw("threads", &GemmBenchOptions::threads)
      .def_rw("precisions", &GemmBenchOptions::precisions)
      .def_rw("shapes", &GemmBenchOptions::shapes)
      .def_rw("layouts", &GemmBenchOptions::layouts)
      .def_rw("kernels", &GemmBenchOptions::kernels)
      .def_rw("samples", &GemmBenchOptions::samples)
      .def_rw("transfers", &GemmBenchOptions::transfers)
      .def_rw("seconds", &GemmBenchOptions::seconds);

  nb::class_<KernelTiming>(module, "KernelTiming")
      .def_ro("name", &KernelTiming::name)
      .def_ro("peer", &KernelTiming::peer)
      .def_ro("skipped", &KernelTiming::skipped)
      .def_ro("plan", &KernelTiming::plan)
      .def_ro("samples_s", &KernelTiming::samples_s)
      .def_ro("median_s", &KernelTiming::median_s)
      .def_ro("gflops", &KernelTiming::gflops)
      .def_ro("ratio", &KernelTiming::ratio)
      .def_ro("rms_error", &KernelTiming::rms_error)
      .def_ro("max_error", &KernelTiming::max_error)
      .def_ro("with_transfers_s", &KernelTiming::with_transfers_s)
      .def_ro("peak_share", &KernelTiming::peak_share);

  nb::class_<GemmBenchCase>(module, "GemmBenchCase")
      .def_ro("name", &GemmBenchCase::name)
      .def_ro("precision", &GemmBenchCase::precision)
      .def_ro("layout", &GemmBenchCase::layout)
      .def_ro("m", &GemmBenchCase::m)
      .def_ro("n", &GemmBenchCase::n)
      .def_ro("k", &GemmBenchCase::k)
      .def_ro("kernels", &GemmBenchCase::kernels)
      .def_ro("peak_gflops", &GemmBenchCase::peak_gflops);

  // By value, so that Python may keep each case.
  module.def(
      "bench_gemm",
      [](const GemmBenchOptions& options, const std::function<void(GemmBenchCase)>& report) {
        return bench_gemm(options, report);
      },
      "options"_a, "report"_a, WithoutGil());
  module.def("bench_memory", &bench_memory, "device"_a, "threads"_a, WithoutGil());
}

}  // namespace gemmate::python
