#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace wigwag::python {

// Runs the callbacks of futures in turn, on threads of its own. The library's threads will not do:
// a callback may wait for a future, and that wait is torch's own, which drives no call.
//
// The future that it waits for may be further down the same lane, and torch does not tell. So a job
// that stalls loses its turn, and the next one starts beside it on another thread.
class CallbackLane {
 public:
  enum class Order : std::uint8_t {
    // For collectives, whose callbacks may call more of them, which all ranks must do in one order.
    // A job has stalled when it sleeps as a wait for a future does, or after seconds of anything.
    kStrict,
    // For messages, which end in no set order. A job has stalled after a few milliseconds.
    kLoose,
  };

  explicit CallbackLane(Order order);
  CallbackLane(const CallbackLane&) = delete;
  CallbackLane& operator=(const CallbackLane&) = delete;
  // Does not wait: the threads run what is left, and then end.
  ~CallbackLane();

  // What `job` throws is dropped.
  void post(std::function<void()> job);

  // Whether a job would have to wait for its turn.
  bool isBusy() const;

 private:
  class Crew;

  std::shared_ptr<Crew> crew_;
};

}  // namespace wigwag::python
