#include "python/binding/request.h"

#include "python/binding/bindings.h"
#include "python/binding/options.h"

namespace wigwag::binding {
namespace {

template <class Wait>
auto awaitAndRelease(const RequestHandle& handle, Wait wait) {
  struct Release {
    ~Release() { call.releaseIfDone(); }
    PendingCall& call;
  } const release{handle.call()};
  return withoutGil([&] { return release.call.visit(wait); });
}

}  // namespace

PendingCall::~PendingCall() {
  if (!request.isDone()) withoutGil([this] { request = {}; });
}

bool PendingCall::releaseIfDone() {
  if (!isDone()) return false;
  // Giving an array back may run Python code, which may come here again.
  if (!std::exchange(isReleased, true)) operands.reset();
  return true;
}

void bindRequests(nb::module_& module) {
  nb::class_<Received>(module, "Received", "What a receive took in.")
      .def_ro("source", &Received::source)
      .def_ro("count", &Received::count)
      .def("__repr__", [](const Received& self) {
        return nb::str("Received(source={}, count={})").format(self.source, self.count);
      });

  nb::class_<RequestHandle>(module, "Request", "A call in flight.")
      .def(
          "is_done",
          [](const RequestHandle& self) {
            if (!self.call().releaseIfDone()) return false;
            withoutGil([&] { self.call().wait(); });
            return true;
          },
          "Whether the call has ended. Never waits, but raises the error of a call that failed.")
      .def(
          "wait",
          [](const RequestHandle& self) {
            awaitAndRelease(self, [](const auto& request) { request.wait(); });
          },
          "Waits until the call has ended, and raises its error if it has one.")
      .def(
          "wait_for",
          [](const RequestHandle& self, nb::handle limit) {
            const auto time = durationOf(limit, "limit");
            return awaitAndRelease(self,
                                   [time](const auto& request) { return request.waitFor(time); });
          },
          nb::arg("limit"), "Like wait, but returns False after `limit` seconds.")
      .def(
          "received",
          [](const RequestHandle& self) {
            return awaitAndRelease(self, [](const auto& request) { return request.received(); });
          },
          "Waits for a receive, and tells what it took in.")
      .def(
          "set_timeout",
          [](const RequestHandle& self, nb::handle timeout) {
            const auto time = durationOf(timeout, "timeout");
            withoutGil([&] {
              self.call().visit([time](const auto& request) { request.setTimeout(time); });
            });
          },
          nb::arg("timeout"), "Gives this call a timeout of its own, counted from now.");
}

}  // namespace wigwag::binding
