#pragma once

#include <unistd.h>
#include <wigwag/communicator.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "python/binding/request.h"

namespace wigwag::binding {

// A communicator and its asynchronous calls, whose arrays must live until it is done with them.
class OpenCommunicator {
 public:
  explicit OpenCommunicator(Communicator communicator);
  OpenCommunicator(const OpenCommunicator&) = delete;
  OpenCommunicator& operator=(const OpenCommunicator&) = delete;

  // Finishes the calls in flight.
  ~OpenCommunicator();

  // Runs `action(Communicator&)` without the GIL.
  template <class Action>
  auto use(Action action) {
    struct Leave {
      ~Leave() { --callers; }
      int& callers;
    } const leave{++callers_};
    return withoutGil([&] { return action(*communicator_); });
  }

  // The same, but it first raises the error of a GPU call that has failed.
  template <class Action>
  auto useIfHealthy(Action action) {
    return use([&, onGpu = gpu()](Communicator& c) {
      if (onGpu != nullptr) onGpu->check();
      return action(c);
    });
  }

  // Null until an array on a GPU has been borrowed.
  python::GpuGroup* gpu() const { return gpu_.get(); }

  // The first array that is on a GPU decides which one this rank uses. Throws ArgumentError.
  python::GpuGroup& gpuFor(int device, const Argument& argument);

  // Whether a thread is inside `use`.
  bool hasCallers() const { return callers_ > 0; }

  void abort(std::string_view reason);

  // Keeps `call` until it has ended.
  void keep(std::shared_ptr<PendingCall> call);

  // For a rank that is failing, and must not wait for calls that its peers may never make.
  void abortIfBusy(std::string_view reason);
  static void abortAllThatAreBusy(std::string_view reason);

  // From now on, closing waits only briefly for calls in which nothing moves. `sys.exit(1)` looks
  // like any other end, and the launcher must get to see its status.
  static void beginExit() noexcept;

  // For a forked child, which drops nothing as it ends, but whose threads may still go on.
  static void awaitAllAtExit();

  // For after the interpreter has ended, when no thread can get the GIL. Python does not drop what
  // a daemon thread can reach, which includes the globals of its module.
  static void finishAllThatAreLeft() noexcept;

 private:
  using Calls = std::vector<std::shared_ptr<PendingCall>>;

  // Without those of a forked child's parent, whose calls never end here.
  static std::vector<std::shared_ptr<OpenCommunicator>> ownOpen();

  void limitForExit(const Calls& calls) noexcept;
  void close() noexcept;

  const pid_t owner_ = getpid();
  Calls calls_;
  std::size_t sweepAt_ = 0;  // the number of calls at which those that have ended are dropped
  int callers_ = 0;          // guarded by the GIL
  std::optional<Communicator> communicator_;
  std::shared_ptr<python::GpuGroup> gpu_;  // set once, under the GIL
};

// `wigwag.Communicator`. Each call shares the communicator while it runs, so one thread may close
// the handle while another is in a call.
class CommunicatorHandle {
 public:
  explicit CommunicatorHandle(Communicator communicator, bool isShrunkFromGpu = false);

  Place place() const { return place_; }

  // Whether `shrink` made it from a communicator that had been given GPU arrays.
  bool isShrunkFromGpu() const { return isShrunkFromGpu_; }

  // Throws ArgumentError, which names `call`, once the handle is closed.
  std::shared_ptr<OpenCommunicator> share(const char* call) const;

  // Runs `action(Communicator&)` without the GIL.
  template <class Action>
  auto use(const char* call, Action action) const {
    return share(call)->use(action);
  }

  bool isClosed() const { return !open_; }
  void close() { open_.reset(); }

  // Aborts the group first if any call would keep it open.
  void closeOnFailure(std::string_view reason);

  // After `close`, this still ends the calls that other threads are in.
  void abort(std::string_view reason) const;

 private:
  Place place_;
  bool isShrunkFromGpu_;
  std::shared_ptr<OpenCommunicator> open_;
  std::weak_ptr<OpenCommunicator> whileInUse_ = open_;
};

}  // namespace wigwag::binding
