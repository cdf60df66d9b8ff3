#include "communicator/setup/member_exchange.h"

#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "communicator/p2p/tag_matcher.h"
#include "core/hash.h"
#include "core/timing.h"
#include "core/wire.h"

namespace wigwag::detail::setup {
namespace {

// The members form a tree, in the order of the list. Parts go up, and the answer comes down.
//
// Only a parent can tell which member is missing. So it first says that it is there. From then on,
// each waits the longer the further it is from the leaves, and the nearest one times out first.
// That holds though each member on the way may come up to a timeout later than the one before.
class MemberExchange {
 public:
  MemberExchange(p2p::TagMatcher& tagMatcher, int rank, std::span<const int> ranks,
                 std::chrono::milliseconds timeout)
      : tagMatcher_(&tagMatcher),
        timeout_(std::min(timeout, timing::kForever)),
        ranks_(ranks),
        index_(static_cast<std::size_t>(std::ranges::find(ranks, rank) - ranks.begin())) {
    const std::size_t first = std::min(firstChildOf(index_), ranks.size());
    children_ = ranks.subspan(first, std::min(kFanOut, ranks.size() - first));
    std::uint64_t hash = ranks.size();
    for (const int member : ranks) hash = mix(mix(hash, 0), static_cast<std::uint64_t>(member));
    tag_ = static_cast<std::int64_t>(hash);
  }

  std::vector<std::string> operator()(const std::string& part) {
    const bool isFirst = std::exchange(isFirst_, false);
    std::string answer = orError([&] { return gather(part, isFirst); });
    if (index_ != 0) answer = orError([&] { return askParent(answer, isFirst); });
    tellChildren(answer);

    std::vector<std::string> parts(ranks_.size());
    for (WireReader reader(partsIn(answer)); !reader.atEnd();) {
      const auto index = reader.get<std::size_t>();
      parts.at(index) = reader.getString();
    }
    return parts;
  }

 private:
  using Length = std::array<std::size_t, 1>;

  static constexpr std::size_t kFanOut = 16;
  // Begins a message of parts, each after its index. Otherwise it has an error's ranks and text.
  static constexpr char kParts = '+';
  static constexpr char kError = '-';

  static std::size_t firstChildOf(std::size_t index) { return index * kFanOut + 1; }

  // The levels of the tree below `index`.
  int heightOf(std::size_t index) const {
    return firstChildOf(index) >= ranks_.size() ? 0 : 1 + heightOf(firstChildOf(index));
  }
  std::chrono::milliseconds graceForChildren() const {
    return heightOf(firstChildOf(index_)) * (timeout_ + timing::kSubgroupLeaderGrace);
  }
  // The root may come last of all this rank's ancestors, and then has its own wait.
  std::chrono::milliseconds graceForParent() const {
    const int height = heightOf(0);
    return 2 * (height - 1) * timeout_ + height * timing::kSubgroupLeaderGrace;
  }

  // A member that has left fails only this exchange, so the others must be told.
  static std::string orError(const std::function<std::string()>& step) try {
    return step();
  } catch (const PeerError& error) {
    return WireWriter().put(kError).putList(error.ranks()).putString(error.what()).bytes();
  }

  static std::string_view partsIn(std::string_view message) {
    WireReader reader(message);
    if (reader.get<char>() == kParts) return message.substr(1);
    std::vector<int> leavers = reader.getList<int>();
    throw PeerError(reader.getString(), std::move(leavers));
  }

  std::string gather(const std::string& part, bool isFirst) {
    if (isFirst) tellChildren({});
    std::vector<Length> lengths(children_.size());
    std::vector<Request> arrivals;
    arrivals.reserve(children_.size());
    for (std::size_t i = 0; i < children_.size(); ++i) {
      arrivals.emplace_back(tagMatcher_->receive(std::span(lengths[i]), children_.subspan(i, 1),
                                                 tagWith(graceForChildren())));
    }
    // All are read even after an error, since the next exchange among these ranks has the same tag.
    std::vector<std::string> messages;
    messages.reserve(children_.size());
    for (std::size_t i = 0; i < children_.size(); ++i) {
      messages.push_back(orError([&] {
        arrivals[i].wait();
        return receiveText(children_[i], lengths[i]);
      }));
    }
    std::string parts = WireWriter().put(kParts).put(index_).putString(part).bytes();
    for (const std::string& message : messages) parts += partsIn(message);
    return parts;
  }

  std::string askParent(const std::string& parts, bool isFirst) {
    const int parent = ranks_[(index_ - 1) / kFanOut];
    if (isFirst) receiveString(parent, {});
    sendString(parts, parent, graceForParent());
    return receiveString(parent, graceForParent());
  }

  p2p::Tag tagWith(std::chrono::milliseconds grace) const {
    return {tag_, p2p::TagSpace::kSetUp, grace};
  }

  void tellChildren(const std::string& text) {
    for (const int other : children_) {
      try {
        sendString(text, other, {});
      } catch (const PeerError&) {  // the next receive from it fails too
      }
    }
  }

  void sendString(const std::string& text, int destination, std::chrono::milliseconds grace) {
    const Length length{text.size()};
    Request(tagMatcher_->send(std::span(length), destination, tagWith(grace))).wait();
    // As bytes, since `char` is int8 on x86-64 and uint8 on Arm.
    const auto bytes = std::as_bytes(std::span(text));
    if (!text.empty()) Request(tagMatcher_->send(bytes, destination, tagWith(grace))).wait();
  }

  std::string receiveString(int source, std::chrono::milliseconds grace) {
    Length length{};
    Request(tagMatcher_->receive(std::span(length), std::array{source}, tagWith(grace))).wait();
    return receiveText(source, length);
  }

  std::string receiveText(int source, Length length) {
    std::string text(length[0], '\0');
    const auto bytes = std::as_writable_bytes(std::span(text));
    if (!text.empty()) Request(tagMatcher_->receive(bytes, std::array{source}, tagWith({}))).wait();
    return text;
  }

  p2p::TagMatcher* tagMatcher_;
  std::chrono::milliseconds timeout_;
  std::span<const int> ranks_;
  std::size_t index_;
  std::span<const int> children_;
  std::int64_t tag_;
  bool isFirst_ = true;
};

}  // namespace

Communicator::Exchange exchangeAmong(p2p::TagMatcher& tagMatcher, int rank,
                                     std::span<const int> ranks,
                                     std::chrono::milliseconds timeout) {
  return MemberExchange(tagMatcher, rank, ranks, timeout);
}

}  // namespace wigwag::detail::setup
