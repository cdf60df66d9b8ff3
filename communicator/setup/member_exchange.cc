#include "communicator/setup/member_exchange.h"

#include <wigwag/error.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "communicator/fault/failure.h"
#include "communicator/p2p/tag_matcher.h"
#include "core/hash.h"
#include "core/timing.h"
#include "core/wire.h"

namespace wigwag::detail::setup {
namespace {

// Only the leader can tell which member is missing. So it first says that it is there, and the
// others then leave it the time to find that out, and to tell them if a member has left.
class MemberExchange {
 public:
  MemberExchange(p2p::TagMatcher& tagMatcher, int rank, std::span<const int> ranks)
      : tagMatcher_(&tagMatcher), rank_(rank), leader_(ranks[0]), others_(ranks.subspan(1)) {
    std::uint64_t hash = ranks.size();
    for (const int member : ranks) hash = mix(mix(hash, 0), static_cast<std::uint64_t>(member));
    tag_ = {static_cast<std::int64_t>(hash), /*isInternal=*/true};
  }

  std::vector<std::string> operator()(const std::string& part) {
    const std::string answer = rank_ == leader_ ? lead(part) : follow(part);
    WireReader reader(answer);
    if (std::vector<int> leavers = fault::readRanks(reader); !leavers.empty())
      throw PeerError(reader.getString(), std::move(leavers));
    std::vector<std::string> parts;
    while (!reader.atEnd()) parts.push_back(reader.getString());
    return parts;
  }

 private:
  using Length = std::array<std::size_t, 1>;

  // The answer lists the ranks that have left, and then holds either the error or all the parts.
  std::string lead(const std::string& part) {
    WireWriter answer;
    try {
      std::vector<Length> lengths(others_.size());
      std::vector<Request> arrivals;
      arrivals.reserve(others_.size());
      for (std::size_t i = 0; i < others_.size(); ++i)
        arrivals.emplace_back(
            tagMatcher_->receive(std::span(lengths[i]), others_.subspan(i, 1), tag_));
      if (std::exchange(isFirst_, false)) tellOthers({});
      fault::writeRanks(answer, {});
      answer.putString(part);
      for (std::size_t i = 0; i < others_.size(); ++i) {
        arrivals[i].wait();
        answer.putString(receiveText(others_[i], lengths[i]));
      }
    } catch (const PeerError& error) {
      answer = {};
      fault::writeRanks(answer, error.ranks());
      tellOthers(answer.putString(error.what()).bytes());
      throw;
    }
    tellOthers(answer.bytes());
    return answer.bytes();
  }

  std::string follow(const std::string& part) {
    sendString(part, leader_);
    if (std::exchange(isFirst_, false)) receiveString(leader_, {});
    return receiveString(leader_, timing::kSubgroupLeaderGrace);
  }

  void tellOthers(const std::string& text) {
    for (const int other : others_) {
      try {
        sendString(text, other);
      } catch (const PeerError&) {  // the next receive from it fails too
      }
    }
  }

  void sendString(const std::string& text, int destination) {
    const Length length{text.size()};
    Request(tagMatcher_->send(std::span(length), destination, tag_)).wait();
    if (!text.empty()) Request(tagMatcher_->send(std::span(text), destination, tag_)).wait();
  }

  std::string receiveString(int source, std::chrono::milliseconds grace) {
    Length length{};
    Request(tagMatcher_->receive(std::span(length), std::array{source}, {tag_.value, true, grace}))
        .wait();
    return receiveText(source, length);
  }

  std::string receiveText(int source, Length length) {
    std::string text(length[0], '\0');
    if (!text.empty())
      Request(tagMatcher_->receive(std::span(text), std::array{source}, tag_)).wait();
    return text;
  }

  p2p::TagMatcher* tagMatcher_;
  int rank_;
  int leader_;
  std::span<const int> others_;
  p2p::Tag tag_;
  bool isFirst_ = true;
};

}  // namespace

Communicator::Exchange exchangeAmong(p2p::TagMatcher& tagMatcher, int rank,
                                     std::span<const int> ranks) {
  return MemberExchange(tagMatcher, rank, ranks);
}

}  // namespace wigwag::detail::setup
