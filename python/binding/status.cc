#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>
#include <wigwag/status.h>

#include "python/binding/bindings.h"

namespace wigwag::binding {
namespace {

std::vector<JobStatus> findJobs(std::optional<int> pid, bool withCalls) {
  return withoutGil([&] {
    return JobStatus::find(pid, withCalls ? StatusDetail::kCalls : StatusDetail::kCounts);
  });
}

}  // namespace

void bindStatus(nb::module_& module) {
  using nb::arg;
  nb::class_<JobStatus>(module, "JobStatus",
                        "A running job at one moment, as wigwag-status shows it.")
      .def_static("find", &findJobs, arg("pid") = nb::none(), nb::kw_only(),
                  arg("with_calls") = false,
                  "The jobs of this user on this host, or only those of one process.")
      .def_prop_ro("verdict", &JobStatus::verdict)
      .def_prop_ro("culprits", &JobStatus::culprits)
      .def("text", &JobStatus::text, arg("lists_all") = false)
      .def("__str__", [](const JobStatus& self) { return self.text(); })
      .def("json", &JobStatus::json)
      .def("trace", &JobStatus::trace)
      .def("metrics", [](const JobStatus& self) { return JobStatus::metrics({&self, 1}); });
  module.def(
      "status",
      [](bool withCalls) {
        std::vector<JobStatus> jobs = findJobs(getpid(), withCalls);
        if (jobs.size() == 1) return jobs.front();
        throw ArgumentError(jobs.empty() ? "status: this process is in no job"
                                         : "status: this process is in several jobs. "
                                           "JobStatus.find(os.getpid()) lists them.");
      },
      nb::kw_only(), arg("with_calls") = false,
      "The job of this process. Any thread may ask at any time.");
}

}  // namespace wigwag::binding
