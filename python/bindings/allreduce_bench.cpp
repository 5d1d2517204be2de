#include "gemmate/allreduce_bench.h"

#include "bindings.h"

namespace gemmate::python {

void bind_allreduce_bench(nb::module_& module) {
  nb::class_<CollectiveTiming>(module, "CollectiveTiming")
      .def_ro("name", &CollectiveTiming::name)
      .def_ro("skipped", &CollectiveTiming::skipped)
      .def_ro("routes_taken", &CollectiveTiming::routes_taken)
      .def_ro("samples_s", &CollectiveTiming::samples_s)
      .def_ro("mean_s", &CollectiveTiming::mean_s)
      .def_ro("median_s", &CollectiveTiming::median_s)
      .def_ro("p99_s", &CollectiveTiming::p99_s)
      .def_ro("wrong", &CollectiveTiming::wrong);

  nb::class_<AllReduceTimings>(module, "AllReduceTimings")
      .def_ro("routes", &AllReduceTimings::routes)
      .def_ro("peer", &AllReduceTimings::peer);

  nb::class_<AllReduceBench>(module, "AllReduceBench")
      .def(nb::init<Job&, const Placement&, std::int64_t>(), "job"_a, "placement"_a, "most_bytes"_a,
           nb::keep_alive<1, 2>(), WithoutGil())
      .def("ranks", &AllReduceBench::ranks, WithoutGil())
      .def(
          "obstacle",
          [](AllReduceBench& self, const std::string& route) {
            return self.obstacle(parse_route(route));
          },
          "route"_a, WithoutGil())
      .def(
          "measure",
          [](AllReduceBench& self, const std::vector<std::string>& names, std::int64_t count,
             const std::string& element, const std::string& reduction, bool in_place, int warm_ups,
             int iterations, int checks) {
            std::vector<Route> routes(names.size());
            for (std::size_t i = 0; i < names.size(); ++i) routes[i] = parse_route(names[i]);
            return self.measure({count, parse_element(element), parse_reduction(reduction),
                                 in_place, warm_ups, iterations, checks},
                                routes);
          },
          "routes"_a, "count"_a, "element"_a, "reduction"_a, nb::kw_only(), "in_place"_a,
          "warm_ups"_a, "iterations"_a, "checks"_a, WithoutGil())
      .def("close", &AllReduceBench::close, WithoutGil());
}

}  // namespace gemmate::python
