#include "communicator/control/allgather.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/wire.h"

namespace wigwag::detail::control {
namespace {

// A message is closed once it has this much, which is well within what a control message may have.
constexpr std::size_t kMessageBytes = std::size_t{256} << 10;

}  // namespace

int Allgather::rankAt(std::size_t distance) const {
  return static_cast<int>((static_cast<std::size_t>(rank_) + distance) % size_);
}

void Allgather::start(std::string part) {
  if (held_.empty()) held_.push_back(std::move(part));
}

void Allgather::receive(int sender, std::string_view bytes) {
  for (WireReader reader(bytes); !reader.atEnd();) arrived_[sender].push_back(reader.getString());
}

std::optional<int> Allgather::awaited() const {
  if (held_.empty() || held_.size() == size_) return std::nullopt;
  return rankAt(held_.size());
}

std::vector<Allgather::Message> Allgather::advance() {
  std::vector<Message> messages;
  while (const std::optional<int> sender = awaited()) {
    const std::size_t count = std::min(held_.size(), size_ - held_.size());
    for (std::size_t index = 0; index < count && !hasSent_;) {
      WireWriter message;
      while (index < count && message.bytes().size() < kMessageBytes)
        message.putString(held_[index++]);
      messages.push_back({rankAt(size_ - held_.size()), message.bytes()});
    }
    hasSent_ = true;

    std::deque<std::string>& arrived = arrived_[*sender];
    if (arrived.size() < count) break;
    const auto end = arrived.begin() + static_cast<std::ptrdiff_t>(count);
    std::move(arrived.begin(), end, std::back_inserter(held_));
    arrived.erase(arrived.begin(), end);
    if (arrived.empty()) arrived_.erase(*sender);
    hasSent_ = false;
  }
  return messages;
}

std::vector<std::string> Allgather::takeParts() {
  std::ranges::rotate(held_, held_.end() - rank_);
  return std::exchange(held_, {});
}

}  // namespace wigwag::detail::control
