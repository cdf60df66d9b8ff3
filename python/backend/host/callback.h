#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "python/backend/counter.h"
#include "python/backend/host/message_order.h"

namespace wigwag::python::host {

class CallOrder;
struct OrderEntry;

// One callback of a future, as the calls that it makes see it.
//
// A callback that has a place in a group's CallOrder calls that group's collectives there. Its
// other collectives start at once, perhaps in another order on another rank, so they carry its
// origin: a hash of which function it is, and of how often that function was added before. Two
// calls that are swapped then differ, and end in a MismatchError.
class Callback {
 public:
  // Makes `callback` this thread's current one while it lives.
  class Scope {
   public:
    explicit Scope(std::shared_ptr<Callback> callback) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::shared_ptr<Callback> outer_;
  };

  // Null outside a callback.
  static const std::shared_ptr<Callback>& current() noexcept;

  // How many callbacks this thread is inside of.
  static int depth() noexcept;

  // The callback that this thread is adding now. Needs the GIL.
  static std::shared_ptr<Callback> add(const std::string& function);

  // That of this thread's callback. Null if there is none, or if it has taken none.
  static const MessageOrder::Position* currentPosition() noexcept;

  // For a new job, whose ranks may have added different callbacks so far.
  static void restartCounts() noexcept;

  explicit Callback(std::uint64_t identity) noexcept;

  // For a callback of a collective, as it is added. Any other future may complete only because of
  // a later message, as a reply does, so its callback counts as the program.
  void takePosition() { position_.emplace(currentPosition()); }

  // Never 0.
  std::uint32_t origin() const noexcept { return origin_; }

  // Set before it runs, if it has a place.
  std::shared_ptr<CallOrder> order;
  std::weak_ptr<OrderEntry> place;

  const Counter collectivesInFlight;

  // The error of its future, until it looks at the future. Meanwhile its calls fail with this
  // error, since they might pass the failed call's output on to a healthy group.
  std::exception_ptr unreadError;

 private:
  using Counts = std::unordered_map<std::string, std::uint64_t>;

  static Counts& countsOfThisThread();

  const std::uint32_t origin_;
  Counts added_;  // by this callback
  std::optional<MessageOrder::Position> position_;
};

}  // namespace wigwag::python::host
