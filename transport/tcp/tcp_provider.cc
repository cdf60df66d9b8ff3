#include "transport/tcp/tcp_provider.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <utility>

#include "core/log.h"
#include "core/os/socket.h"
#include "core/wire.h"
#include "transport/connect/addresses.h"
#include "transport/connect/tcp_socket.h"
#include "transport/tcp/striped_link.h"

namespace wigwag::detail::tcp {
namespace {

// A fast interface gains from several: bonds and switches spread connections, not packets, and
// clouds limit the rate of each. On one that a single connection fills, they only get in each
// other's way.
constexpr std::size_t kLeastStripesIfFast = 4;

// Once a link carries large messages, each side sends kWantStripes if it can spare the descriptors.
// When both have, the side that dialled the link dials the stripes, and each side tells the other
// of every stripe that it has attached. The link does without a stripe that cannot be connected.
class TcpConnector final : public transport::Connector {
 public:
  explicit TcpConnector(transport::ConnectorHooks hooks) : hooks_(std::move(hooks)) {}

  void start() override { hooks_.openSocket(/*needsTcp=*/true); }

  void onDialled(connect::Dial::Result& result) override {
    firstAddress_ = result.address;
    makeLink(*result.connection);
  }

  void accept(std::uint64_t index, connect::FramedSocket& connection) override {
    using enum connect::FrameType;
    if (index == 0) {
      connection.send(kAccepted);
      return makeLink(connection);
    }
    if (!hasDescriptors_.value_or(false) || !connection.isTcp()) {
      return connection.send(kRefused, "it has asked for no stripes");
    }
    try {
      if (!connect::canShareTheLoad(firstLocalAddress_, os::localAddress(connection.socket()))) {
        return connection.send(kRefused, "its interface there is too slow");
      }
      connection.send(kAccepted);
      attach(index, connection);
    } catch (const Error& error) {
      logMissingStripe(error.what());
    }
  }

  void onMessage(std::string_view bytes) override {
    WireReader reader(bytes);
    const auto message = reader.get<Message>();
    if (message == Message::kWantStripes) peerWantsStripes_ = true;
    if (message == Message::kHasStripe && link_ != nullptr)
      link_->enable(reader.get<std::uint64_t>());
    hooks_.wake();
  }

  void advance(bool isTick) override {
    if (link_ == nullptr || !(carriesBulk_ || peerWantsStripes_)) return;
    if (!hasDescriptors_.has_value()) {
      hasDescriptors_ = hooks_.reserveDescriptors(StripedLink::kMaxStripes);
      if (*hasDescriptors_) {
        send(Message::kWantStripes);
      } else {
        logMissingStripe("too few descriptors to spare. Raise ulimit -n.");
      }
    }
    try {
      if (*hasDescriptors_ && peerWantsStripes_ && firstAddress_)
        startDials(*std::exchange(firstAddress_, std::nullopt));
      for (auto entry = dials_.begin(); entry != dials_.end();) {
        auto& [index, dial] = *entry;
        const auto result = dial.advance(isTick);
        if (result) attach(index, *result->connection);
        if (!result && dial.hasFailed()) logMissingStripe(dial.report());
        entry = result || dial.hasFailed() ? dials_.erase(entry) : std::next(entry);
      }
    } catch (const Error& error) {
      stop();
      logMissingStripe(error.what());
    }
  }

  bool needsTicks() const override { return !dials_.empty(); }
  void stop() noexcept override { dials_.clear(); }

 private:
  enum class Message : std::uint8_t {
    kWantStripes,
    kHasStripe,  // with its index
  };

  void send(Message message, std::uint64_t index = 0) const {
    hooks_.sendMessage(WireWriter().put(message).put(index).bytes());
  }

  void makeLink(connect::FramedSocket& connection) {
    auto first = std::make_unique<TcpLink>(connection.release());
    // On loopback the processors are the limit, and stripes would gain nothing.
    if (hooks_.context.self.networkKey == hooks_.peer.networkKey)
      return hooks_.onLink(std::move(first));

    firstLocalAddress_ = first->path().local;
    auto link = std::make_unique<StripedLink>(std::move(first), [this] {
      carriesBulk_ = true;
      hooks_.wake();
    });
    link_ = link.get();
    hooks_.onLink(std::move(link));
    hooks_.wake();  // the peer may want stripes already
  }

  // Every route gets the same number of stripes.
  void startDials(const os::SocketAddress& first) {
    const std::vector<os::SocketAddress> routes =
        connect::parallelRoutes(hooks_.context.self, hooks_.peer, first);
    const std::size_t least =
        connect::canOneConnectionFill(firstLocalAddress_) ? 1 : kLeastStripesIfFast;
    const std::size_t each = (least + routes.size() - 1) / routes.size();
    const std::size_t count = std::min<std::size_t>(each * routes.size(), StripedLink::kMaxStripes);
    for (std::size_t index = 1; index < count; ++index) {
      dials_.try_emplace(index, hooks_.context, hooks_.peer,
                         std::vector{routes[index % routes.size()]}, connect::Purpose::kLink,
                         hooks_.firstDialKey + index);
    }
  }

  void attach(std::uint64_t index, connect::FramedSocket& connection) {
    const os::FileDescriptor& socket = connection.socket();
    link_->attach(index, std::make_unique<TcpLink>(connection.release()));
    send(Message::kHasStripe, index);
    log(hooks_.context.log, LogLevel::kDebug, "stripe {} from {} to {}", index,
        os::localAddress(socket).host(), os::remoteAddress(socket).host());
  }

  void logMissingStripe(std::string_view why) const {
    log(hooks_.context.log, LogLevel::kInfo, "a TCP link does without a stripe: {}", why);
  }

  const transport::ConnectorHooks hooks_;
  StripedLink* link_ = nullptr;
  os::SocketAddress firstLocalAddress_;
  std::optional<os::SocketAddress> firstAddress_;  // on the side that has yet to dial the stripes
  bool peerWantsStripes_ = false;
  std::optional<bool> hasDescriptors_;
  std::map<std::uint64_t, connect::Dial> dials_;
  std::atomic<bool> carriesBulk_{false};  // set by the thread that uses the link
};

class TcpProvider final : public transport::Provider {
 public:
  std::string_view name() const override { return "tcp"; }
  bool canReach(const connect::Endpoint&, const connect::Endpoint&) const override { return true; }
  bool needsTcp() const override { return true; }

  std::unique_ptr<transport::Connector> makeConnector(transport::ConnectorHooks hooks) override {
    return std::make_unique<TcpConnector>(std::move(hooks));
  }

  transport::LinkEstimate estimate(const connect::Endpoint& self, Endpoints peers) const override {
    if (std::ranges::count(peers, self.networkKey, &connect::Endpoint::networkKey) ==
        std::ssize(peers)) {
      return {kLoopbackCost};
    }
    const auto fastest = std::ranges::find_if_not(self.addresses, &os::SocketAddress::isLoopback);
    return {kSocketCost,
            fastest != self.addresses.end() && connect::canOneConnectionFill(*fastest)};
  }
};

}  // namespace

std::unique_ptr<transport::Provider> makeProvider() { return std::make_unique<TcpProvider>(); }

}  // namespace wigwag::detail::tcp
