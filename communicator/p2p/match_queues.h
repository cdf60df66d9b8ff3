#pragma once

// The two queues of tag matching. Both are ordered by tag, then by source, then by age, so a match
// takes logarithmic time in whatever order receives and messages come.

#include <compare>
#include <cstdint>
#include <map>
#include <vector>

#include "communicator/p2p/p2p_request.h"

namespace wigwag::detail::p2p {

struct MatchKey {
  std::int64_t tag = 0;
  TagSpace space = TagSpace::kUser;
  int source = 0;
  std::uint64_t order = 0;

  friend auto operator<=>(const MatchKey&, const MatchKey&) = default;
};

// The receives that have met no message. Each is listed under each of its sources, or only under
// kAnySource.
class PostedReceives {
 public:
  void add(const P2pRequestPtr& receive);
  // Null if it is not here.
  P2pRequestPtr remove(const P2pRequest& receive);
  void clear() { receives_.clear(); }

  // The oldest one that takes `message`, or null.
  P2pRequestPtr find(const UnexpectedMessage& message) const;
  // Oldest first.
  std::vector<P2pRequestPtr> all() const;

 private:
  std::map<MatchKey, P2pRequestPtr> receives_;
  std::uint64_t added_ = 0;
};

// The messages that have met no receive. A message is known by its tag, source and number.
class UnexpectedMessages {
 public:
  void add(UnexpectedMessage message);
  // Puts `message` in the place of its announcement. False if there is none.
  bool replace(UnexpectedMessage message);
  void remove(const UnexpectedMessage& message);
  void clear() { messages_.clear(); }

  // The first to arrive of those that `receive` takes, or null.
  UnexpectedMessage* find(const P2pRequest& receive);

 private:
  struct Entry {
    UnexpectedMessage message;
    std::uint64_t arrival = 0;
  };

  std::map<MatchKey, Entry> messages_;
  std::uint64_t added_ = 0;
};

}  // namespace wigwag::detail::p2p
