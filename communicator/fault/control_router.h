#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "communicator/fault/control_handler.h"
#include "core/mutex.h"

namespace wigwag::detail::fault {

// Takes the events of one mesh to the groups that they concern. Thread-safe.
class ControlRouter {
 public:
  using Handler = std::shared_ptr<ControlHandler>;

  // While one exists, messages for unknown groups are kept, and `add` delivers them. The survivors
  // of a shrink learn of their new group at different times, and each has one until it has.
  class ShrinkScope {
   public:
    explicit ShrinkScope(ControlRouter& router);
    ShrinkScope(const ShrinkScope&) = delete;
    ShrinkScope& operator=(const ShrinkScope&) = delete;
    ~ShrinkScope();

   private:
    ControlRouter& router_;
  };

  // The handler is told of its peers' earlier losses too. No peer is forgotten while `make` runs.
  void add(const std::function<Handler()>& make);
  void remove(std::uint64_t id);
  // Null if there is none.
  Handler find(std::uint64_t id) const;
  std::vector<Handler> handlers() const;
  std::size_t size() const;

  // This rank goes on, or may go on, in a group that replaces one of its others.
  void noteMovingOn();

  // On the mesh thread.
  void onMessage(mesh::Peer& from, std::string_view message);
  void onLoss(mesh::Peer& peer, const mesh::Loss& loss);
  Deadline onTick(Clock::time_point now);
  // Has `mesh` forget the idle peers that are in no group, once `release` has let go of them.
  void forgetUnusedPeers(mesh::Mesh& mesh, const std::function<bool(const mesh::Peer&)>& release);

 private:
  bool isInAnyGroup(const mesh::Peer& peer) const;
  void deliver(mesh::Peer& from, std::string_view message) WIGWAG_REQUIRES(delivery_);
  void deliverHeld() WIGWAG_REQUIRES(delivery_);

  // Held while a handler is called, so that each gets a peer's events in order. It is taken before
  // the handlers' locks.
  Mutex delivery_;
  std::map<mesh::Peer*, mesh::Loss, std::less<>> losses_ WIGWAG_GUARDED_BY(delivery_);
  int shrinks_ WIGWAG_GUARDED_BY(delivery_) = 0;
  std::vector<std::pair<mesh::Peer*, std::string>> held_ WIGWAG_GUARDED_BY(delivery_);
  bool hasMovedOn_ WIGWAG_GUARDED_BY(delivery_) = false;
  // The groups that want a tick before `nextTick_`.
  std::map<std::uint64_t, Deadline> due_ WIGWAG_GUARDED_BY(delivery_);
  Deadline nextTick_ WIGWAG_GUARDED_BY(delivery_);

  mutable Mutex mutex_;  // no other lock is taken under it
  std::map<std::uint64_t, Handler> handlers_ WIGWAG_GUARDED_BY(mutex_);
  // The same, for the pass of every tick. Reads from an array overlap, and those from a tree do
  // not.
  std::vector<const ControlHandler*> polled_ WIGWAG_GUARDED_BY(mutex_);
  bool mayHaveUnusedPeers_ WIGWAG_GUARDED_BY(mutex_) = false;
};

}  // namespace wigwag::detail::fault
