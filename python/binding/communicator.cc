// The methods of `wigwag.Communicator` that move no data: set-up, groups and failure.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>
#include <wigwag/error.h>

#include <string>
#include <vector>

#include "python/binding/bindings.h"
#include "python/binding/options.h"
#include "python/binding/stores.h"
#include "python/library/exit_status.h"

namespace wigwag::binding {
namespace {

using nb::arg;

// `wigwag.Registration`. It keeps the array, whose memory must not be freed while it is pinned.
class RegistrationHandle {
 public:
  RegistrationHandle(const CommunicatorHandle& owner, nb::handle data)
      : array_(data, Access::kRead, {"register_buffer", owner.place().globalRank, "data"}),
        registration_(owner.use("register_buffer", [buffer = array_.buffer()](Communicator& c) {
          return c.registerBuffer(buffer);
        })) {}
  ~RegistrationHandle() {
    withoutGil([this] { registration_ = {}; });
  }

 private:
  Array array_;
  Registration registration_;
};

template <class Connect>
CommunicatorHandle connectWith(nb::handle given, Connect connect) {
  const Options options = optionsOf(given);
  nb::module_::import_("wigwag._exit").attr("finish_calls_if_child")();
  return CommunicatorHandle(withoutGil([&] { return connect(options); }));
}

std::vector<std::string> callExchange(nb::handle exchange, const std::string& own) {
  const nb::gil_scoped_acquire gil;
  std::vector<nb::bytes> parts;
  if (!nb::try_cast(exchange(nb::bytes(own.data(), own.size())), parts))
    throw ArgumentError("from_exchange: the exchange must return a list of bytes");
  std::vector<std::string> all;
  all.reserve(parts.size());
  for (const nb::bytes& part : parts) all.emplace_back(part.c_str(), part.size());
  return all;
}

void bindSetUp(nb::class_<CommunicatorHandle>& type) {
  type.def(
      "__init__",
      [](CommunicatorHandle* self, const StoreHandle& store, int rank, int size, nb::handle given) {
        new (self) CommunicatorHandle(connectWith(given, [&](const Options& options) {
          return Communicator(store.store(), rank, size, options);
        }));
      },
      arg("store"), arg("rank"), arg("size"), arg("options") = nb::none(),
      "Finds the other ranks through `store`.");
  type.def_static(
      "from_environment",
      [](nb::handle given) { return connectWith(given, &Communicator::fromEnvironment); },
      arg("options") = nb::none(),
      "Under mpirun or srun, or from RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.");
  type.def_static(
      "from_exchange",
      [](const nb::callable& exchange, int rank, int size, nb::handle given) {
        return connectWith(given, [&](const Options& options) {
          return Communicator::fromExchange(
              [&](const std::string& own) { return callExchange(exchange, own); }, rank, size,
              options);
        });
      },
      arg("exchange"), arg("rank"), arg("size"), arg("options") = nb::none(),
      "Finds the other ranks through an allgather of bytes that you already have.");
  type.def_static(
      "join",
      [](const StoreHandle& store, nb::handle given) {
        return connectWith(given, [&](const Options& options) {
          return Communicator::join(store.store(), options);
        });
      },
      arg("store"), arg("options") = nb::none(),
      "Waits until a running group admits this process with `grow`, and returns that group.");
  type.def_prop_ro("rank", [](const CommunicatorHandle& self) { return self.place().rank; });
  type.def_prop_ro("size", [](const CommunicatorHandle& self) { return self.place().size; });
  type.def_prop_ro("global_rank",
                   [](const CommunicatorHandle& self) { return self.place().globalRank; });
  type.def(
      "set_name",
      [](const CommunicatorHandle& self, const std::string& name) {
        self.use("set_name", [&](Communicator& c) { c.setName(name); });
      },
      arg("name"), "Sets what this rank's errors and warnings call the group.");
  type.def("__repr__", [](const CommunicatorHandle& self) {
    return nb::str("<wigwag.Communicator, rank {} of {}{}>")
        .format(self.place().rank, self.place().size, self.isClosed() ? ", closed" : "");
  });
  type.def(
      "register_buffer",
      [](const CommunicatorHandle& self, nb::handle data) {
        return std::make_unique<RegistrationHandle>(self, data);
      },
      arg("data"), "Pins `data` for RDMA, for as long as the result lives.");
}

// `error` is what ends a `with` block. None and `sys.exit(0)` are no failures.
bool isFailure(nb::handle error) {
  if (!nb::isinstance(error, PyExc_SystemExit)) return !error.is_none();
  return static_cast<bool>(nb::bool_(error.attr("code")));
}

void bindClosing(nb::class_<CommunicatorHandle>& type) {
  type.def("close", &CommunicatorHandle::close,
           "Finishes the calls in flight, and tells the others that this rank left.");
  type.def("__enter__", [](nb::handle self) { return nb::borrow(self); });
  type.def(
      "__exit__",
      [](CommunicatorHandle& self, nb::handle /*kind*/, nb::handle error, nb::handle /*trace*/) {
        if (!isFailure(error)) return self.close();
        self.closeOnFailure(std::string("it raised ") + nb::repr(error).c_str());
      },
      arg().none(), arg().none(), arg().none());

  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] {
    OpenCommunicator::beginExit();
    const nb::handle uncaught = PySys_GetObject("last_value");
    if (!uncaught.is_valid()) return;
    OpenCommunicator::abortAllThatAreBusy(std::string("it is exiting on ") +
                                          nb::repr(uncaught).c_str());
  }));
  Py_AtExit(&OpenCommunicator::finishAllThatAreLeft);
}

void bindGroups(nb::class_<CommunicatorHandle>& type) {
  type.def(
      "split",
      [](const CommunicatorHandle& self, std::optional<int> colour,
         int key) -> std::optional<CommunicatorHandle> {
        auto group = self.share("split")->useIfHealthy(
            [&](Communicator& c) { return c.split(colour.value_or(kNoColour), key); });
        if (!group) return std::nullopt;
        return CommunicatorHandle(std::move(*group));
      },
      arg("colour").none(), arg("key") = 0,
      "A collective that makes one group for each colour. A rank that passes None gets None.");
  type.def(
      "subgroup",
      [](const CommunicatorHandle& self, const std::vector<int>& ranks) {
        return CommunicatorHandle(self.share("subgroup")->useIfHealthy([&](Communicator& c) {
          return c.subgroup(ranks);
        }));
      },
      arg("ranks"), "The group of `ranks`, ranked as listed. Only they call it.");
  type.def(
      "grow",
      [](const CommunicatorHandle& self, const StoreHandle& store, int count) {
        const std::shared_ptr<OpenCommunicator> open = self.share("grow");
        return CommunicatorHandle(open->use([&, gpu = open->gpu()](Communicator& c) {
          if (gpu != nullptr) gpu->finish();
          return c.grow(store.store(), count);
        }));
      },
      arg("store"), arg("count"),
      "A collective that admits `count` processes which call `join`. Returns the group of all.");
  type.def(
      "shrink",
      [](const CommunicatorHandle& self) {
        const std::shared_ptr<OpenCommunicator> open = self.share("shrink");
        if (open->gpu() != nullptr) open->gpu()->markErrorsReported();
        Communicator survivors = open->use([](Communicator& c) { return c.shrink(); });
        return CommunicatorHandle(std::move(survivors), open->gpu() != nullptr);
      },
      "After a failure, every survivor calls this once and gets a communicator of them all.");
}

// The host counts the marker of a GPU call, which may succeed although the call fails.
void refuseToCount(const CommunicatorHandle& self, const char* call) {
  throw ArgumentError(std::string(call) + " on rank " + std::to_string(self.place().globalRank) +
                      ": calls are counted only in a group that has had no GPU arrays");
}

void bindFailure(nb::class_<CommunicatorHandle>& type) {
  type.def(
      "check",
      [](const CommunicatorHandle& self) {
        self.share("check")->useIfHealthy([](Communicator& c) { c.check(); });
      },
      "Raises the communicator's error, if it has failed.");
  type.def(
      "finished_calls",
      [](const CommunicatorHandle& self) {
        if (self.share("finished_calls")->gpu() != nullptr) refuseToCount(self, "finished_calls");
        return self.use("finished_calls", [](Communicator& c) { return c.finishedCalls(); });
      },
      "How many collectives have succeeded on this rank.");
  type.def(
      "finished_before_shrink",
      [](const CommunicatorHandle& self) {
        const char* const name = "finished_before_shrink";
        if (self.isShrunkFromGpu()) refuseToCount(self, name);
        return self.use(name, [](Communicator& c) { return c.finishedBeforeShrink(); });
      },
      "The number of the old group's last collective that succeeded on every survivor.");
  type.def(
      "recent_calls",
      [](const CommunicatorHandle& self) {
        return self.use("recent_calls", [](Communicator& c) { return c.recentCalls(); });
      },
      "This rank's latest collectives, oldest first, one a line.");
  type.def(
      "abort",
      [](const CommunicatorHandle& self, const std::string& reason) { self.abort(reason); },
      arg("reason"), "Fails this communicator on every rank, with an AbortError.");
  type.def(
      "set_timeout",
      [](const CommunicatorHandle& self, nb::handle timeout) {
        const auto time = durationOf(timeout, "timeout");
        const std::shared_ptr<OpenCommunicator> open = self.share("set_timeout");
        open->use([time, gpu = open->gpu()](Communicator& c) {
          c.setTimeout(time);
          if (gpu != nullptr) gpu->setTimeout(time);
        });
      },
      arg("timeout"), "Changes how long a call of this rank may wait with nothing moving.");
}

}  // namespace

void bindRegistration(nb::module_& module) {
  const nb::class_<RegistrationHandle> type(module, "Registration", "Keeps an array pinned.");
}

// For wigwag/_exit.py.
void bindExit(nb::module_& module) {
  module.def("_abort_busy_communicators",
             [](const std::string& reason) { OpenCommunicator::abortAllThatAreBusy(reason); });
  module.def("_finish_calls", [] {
    OpenCommunicator::awaitAllAtExit();
    return !python::failsAtExit();
  });
}

void bindCommunicator(nb::class_<CommunicatorHandle>& type) {
  bindSetUp(type);
  bindClosing(type);
  bindGroups(type);
  bindFailure(type);
}

}  // namespace wigwag::binding
