#pragma once

#include <compare>
#include <cstdint>
#include <list>
#include <set>

#include "python/backend/common.h"

namespace wigwag::python::host {

// Messages of one channel are matched in the order in which they start.
struct Channel {
  std::uint64_t starter = 0;  // the id of a MessageStarter
  bool isSend = false;
  std::int64_t tag = 0;
  int peer = 0;  // kAnySource overlaps with every peer

  friend auto operator<=>(const Channel&, const Channel&) = default;
};

// Finds the message of a callback that another one has overtaken: one that would have started
// after it, had each callback run at the moment when it was added.
//
// Messages cannot wait behind callbacks as collectives do. A peer may need the message before it
// makes the call that the callback waits for, and nobody knows beforehand which callbacks will send
// or receive. So they start at once, and this keeps the callbacks in the order in which they would
// have run, each with the channels used between it and the next. Any thread may call.
class MessageOrder {
  using Positions = std::list<std::set<Channel>>;

 public:
  // A callback's position, for as long as it may run. Null stands for code outside callbacks.
  class Position {
   public:
    // Of a callback that `parent` adds now.
    explicit Position(const Position* parent);
    Position(const Position&) = delete;
    Position& operator=(const Position&) = delete;
    ~Position();

   private:
    friend class MessageOrder;

    MessageOrder& order_ = processLocal<MessageOrder>();
    Positions::iterator at_;
  };

  bool hasCallbacks();
  bool isOvertaken(const Position* caller, const Channel& channel);
  void noteStarted(const Position* caller, const Channel& channel);

 private:
  Positions::iterator find(const Position* position) WIGWAG_REQUIRES(mutex_);

  Mutex mutex_;
  Positions positions_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::python::host
