#include "transport/tcp/striping.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/socket.h"
#include "core/wire.h"
#include "transport/addresses.h"
#include "transport/tcp/tcp_socket.h"

namespace wigwag::detail {
namespace {

// A fast interface gains from several: bonds and switches spread connections, not packets, and
// clouds limit the rate of each. On one that a single connection fills, they only get in each
// other's way.
constexpr std::size_t kLeastStripesIfFast = 4;

}  // namespace

Striping::Striping(const DialContext& context, Hooks hooks)
    : context_(context), hooks_(std::move(hooks)) {}

std::unique_ptr<Link> Striping::makeLink(std::unique_ptr<Conduit> first,
                                         const std::optional<SocketAddress>& dialledAt) {
  const FileDescriptor& socket = first->socket();
  auto link = std::make_unique<StripedLink>(std::make_unique<TcpLink>(std::move(first)), [this] {
    carriesBulk_ = true;
    hooks_.wake();
  });
  paths_.reserve(StripedLink::kMaxStripes);
  paths_.push_back({&socket, Clock::now()});
  toDial_ = dialledAt;
  link_ = link.get();
  return link;
}

void Striping::hear(const Frame& frame) {
  if (frame.type == FrameType::kWantStripes) {
    peerWants_ = true;
  } else if (link_ != nullptr) {
    link_->enable(WireReader(frame.payload).get<std::uint64_t>());
  }
}

void Striping::accept(std::uint64_t index, std::unique_ptr<Channel> channel) {
  if (!canSpare_.value_or(false) || !channel->isTcp()) {
    return channel->send(FrameType::kRefused, "it has asked for no stripes");
  }
  try {
    if (!canShareTheLoad(localAddress(*paths_[0].socket), localAddress(channel->socket()))) {
      return channel->send(FrameType::kRefused, "its interface there is too slow");
    }
    channel->send(FrameType::kAccepted);
    attach(index, *channel);
  } catch (const Error& error) {
    logMiss(error.what());
  }
}

void Striping::advance(const Endpoint& peer, bool isTick) {
  if (link_ == nullptr || !(carriesBulk_ || peerWants_)) return;
  if (!canSpare_.has_value()) {
    canSpare_ = hooks_.reserve(StripedLink::kMaxStripes);
    if (*canSpare_) {
      hooks_.tellPeer(FrameType::kWantStripes, {});
    } else {
      logMiss("too few descriptors to spare. Raise ulimit -n.");
    }
  }
  try {
    if (*canSpare_ && peerWants_ && toDial_) {
      const SocketAddress first = *toDial_;
      toDial_.reset();
      startDials(peer, first);
    }
    for (auto entry = dials_.begin(); entry != dials_.end();) {
      auto& [index, dial] = *entry;
      const auto answer = dial.advance(isTick);
      if (answer) attach(index, *answer->channel);
      if (!answer && dial.isHopeless()) logMiss(dial.report());
      entry = answer || dial.isHopeless() ? dials_.erase(entry) : std::next(entry);
    }
  } catch (const Error& error) {
    stopDialling();
    logMiss(error.what());
  }
}

// Every route gets the same number of stripes.
void Striping::startDials(const Endpoint& peer, const SocketAddress& first) {
  const std::vector<SocketAddress> routes = parallelRoutes(context_.self, peer, first);
  const std::size_t least =
      canOneConnectionFill(localAddress(*paths_[0].socket)) ? 1 : kLeastStripesIfFast;
  const std::size_t each = (least + routes.size() - 1) / routes.size();
  const std::size_t count = std::min<std::size_t>(each * routes.size(), StripedLink::kMaxStripes);
  for (std::size_t index = 1; index < count; ++index) {
    dials_.try_emplace(index, context_, peer, std::vector{routes[index % routes.size()]},
                       Purpose::kStripe, index);
  }
}

void Striping::attach(std::uint64_t index, Channel& channel) {
  const FileDescriptor& socket = channel.socket();
  link_->attach(index, std::make_unique<TcpLink>(channel.release()));
  paths_.push_back({&socket, Clock::now()});
  hooks_.tellPeer(FrameType::kHasStripe, WireWriter().put(index).bytes());
  log(context_.log, LogLevel::kDebug, "stripe {} from {} to {}", index, localAddress(socket).host(),
      remoteAddress(socket).host());
}

void Striping::logMiss(std::string_view why) const {
  log(context_.log, LogLevel::kInfo, "a TCP link does without a stripe: {}", why);
}

void Striping::checkPaths(Clock::time_point now) {
  for (Path& path : paths_) {
    const auto sinceLastAnswer = acknowledgementOwed(*path.socket);
    if (!sinceLastAnswer) {
      path.lastWell = now;
    } else if (*sinceLastAnswer >= kCutAfter && now - path.lastWell >= kCutAfter) {
      throw Error(fmt::format("its host has acknowledged nothing at {} for {} s",
                              remoteAddress(*path.socket).host(), kCutAfter.count()));
    }
  }
}

}  // namespace wigwag::detail
