#include "rendezvous/stores/store_server.h"

#include <fmt/core.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "core/log.h"
#include "core/mutex.h"
#include "core/os/socket.h"
#include "core/os/system.h"
#include "core/timing.h"
#include "rendezvous/stores/secret_file.h"
#include "rendezvous/stores/store_connection.h"
#include "rendezvous/stores/store_limits.h"
#include "rendezvous/stores/store_protocol.h"
#include "transport/connect/poller.h"

namespace wigwag::detail::stores {
namespace {

// The most connections that have yet to prove the secret. The oldest makes room for a new one; if
// it was a rank after all, it dials again.
constexpr std::size_t kMaxUnauthenticated = 128;

StoreOwner thisProcessAsOwner() {
  StoreOwner owner{getpid(), {}};
  os::hostName().copy(owner.host.data(), owner.host.size());
  return owner;
}

[[noreturn]] void throwCannotListen(const os::SocketAddress& address, int error) {
  const std::string message = fmt::format("the store cannot listen at {}: {}", address.toString(),
                                          std::generic_category().message(error));
  if (error == EADDRINUSE) throw AddressInUse(message, address);
  throw SetupError(message);
}

std::vector<os::FileDescriptor> listOf(os::FileDescriptor listener) {
  std::vector<os::FileDescriptor> listeners;
  listeners.push_back(std::move(listener));
  return listeners;
}

// Listens at `addressOf(family, port)` in each family that this host has, on one port.
std::vector<os::FileDescriptor> listenInBothFamilies(os::SocketAddress (*addressOf)(int,
                                                                                    std::uint16_t),
                                                     std::uint16_t port) {
  std::vector<os::FileDescriptor> listeners;
  const bool portIsGiven = port != 0;
  for (const int family : {AF_INET, AF_INET6}) {
    const os::SocketAddress address = addressOf(family, port);
    if (os::FileDescriptor listener = os::tryListen(address)) {
      port = os::localAddress(listener).port();
      listeners.push_back(std::move(listener));
    } else if ((errno == EADDRINUSE && portIsGiven) || (family == AF_INET6 && listeners.empty())) {
      throwCannotListen(address, errno);
    }
  }
  return listeners;
}

}  // namespace

std::vector<os::FileDescriptor> listenAt(const os::SocketAddress& address) {
  os::FileDescriptor listener = os::tryListen(address);
  if (!listener) throwCannotListen(address, errno);
  return listOf(std::move(listener));
}

std::vector<os::FileDescriptor> listenEverywhere(std::uint16_t port) {
  return listenInBothFamilies(os::SocketAddress::any, port);
}

std::vector<os::FileDescriptor> listenAs(const std::string& host, std::uint16_t port) {
  if (host.empty()) throw ArgumentError("a store's server needs a host");
  if (os::isLocalhost(host)) return listenInBothFamilies(os::SocketAddress::loopback, port);
  if (const auto number = os::SocketAddress::parse(host, port)) {
    if (os::FileDescriptor listener = os::tryListen(*number)) return listOf(std::move(listener));
    // An address that is not this host's may be forwarded to it.
    if (errno != EADDRNOTAVAIL || number->isLoopback()) throwCannotListen(*number, errno);
  }
  return listenEverywhere(port);
}

class StoreServer::Loop {
 public:
  Loop(std::vector<os::FileDescriptor> listeners, const Options& options,
       const launch::JobIdentity& job, std::optional<LateListeners> late)
      : secret_(options.secret),
        timeout_(options.timeout),
        log_(options.log),
        job_(job),
        late_(std::move(late)),
        stop_(os::FileDescriptor::open("the store's eventfd",
                                       [] { return eventfd(0, EFD_CLOEXEC); })) {
    stopWatch_.emplace(poller_, stop_.get(), [this] { beginClosing(); });
    addListeners(std::move(listeners));
    thread_ = os::startThread("wigwag-store", [this] { run(); });
  }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  ~Loop() {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

  bool isInherited() const { return generation_ != os::forkGeneration(); }

  void set(const std::string& key, const std::string& value) {
    checkUsable();
    const std::optional<std::uint64_t> clients = table_.set(key, value);
    if (!clients) throw ResourceError(kStoreIsFull);
    const MutexLock lock(mutex_);
    clientsAtLastSet_ = std::max(clientsAtLastSet_, *clients);
  }

  std::optional<std::string> get(const std::string& key) {
    checkUsable();
    std::optional<StoreTable::Value> value = table_.get(key);
    if (!value) return std::nullopt;
    const MutexLock lock(mutex_);
    clientsAtLastRead_ = value->clientsBefore;
    return std::move(value->bytes);
  }

 private:
  struct Listener {
    Listener(Loop& loop, os::FileDescriptor opened)
        : socket(std::move(opened)), watch(loop.poller_, socket.get(), [this, &loop] {
            loop.attempt([&] { loop.acceptSome(socket); });
          }) {}

    os::FileDescriptor socket;
    connect::Poller::Watch watch;
  };

  struct Client {
    Client(Loop& loop, std::uint64_t key, os::FileDescriptor accepted, StoreSession begun)
        : socket(std::move(accepted)),
          session(std::move(begun)),
          watch(loop.poller_, socket.get(), [&loop, key] {
            if (!loop.attempt([&] { loop.serve(key); })) loop.drop(key);
          }) {}

    bool isWriting() const { return !session.output().empty(); }

    os::FileDescriptor socket;
    StoreSession session;
    connect::Poller::Watch watch;
    Clock::time_point lastActive = Clock::now();  // until it has authenticated: when it connected
  };

  // Throws an error of the server's thread, once.
  void checkUsable() {
    if (isInherited()) throw Error("a forked child cannot use its parent's store");
    const MutexLock lock(mutex_);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void run() {
    for (Deadline tick; !closeBy_ || (!clients_.empty() && Clock::now() < *closeBy_);) {
      const bool hasTimers = closeBy_ || late_ || !unauthenticated_.empty();
      const bool hasFoundAll = poller_.wait(hasTimers ? tick : Deadline::max());
      tick = Clock::now() + timing::kStoreServerTick;
      poller_.dispatch();
      // While requests may still be unread, no client can be called idle.
      if (hasFoundAll) dropIdleClients();
      if (late_ && Clock::now() > lastArrival_ + timing::kStoreLateListenDelay)
        attempt([this] { openLateListeners(); });
    }
  }

  // Whether `step` has succeeded.
  bool attempt(const std::function<void()>& step) try {
    step();
    return true;
  } catch (const std::exception&) {
    {
      const MutexLock lock(mutex_);
      error_ = std::current_exception();
    }
    Clock::sleepFor(timing::kStoreErrorBackoff);
    return false;
  }

  void openLateListeners() {
    std::optional<LateListeners> late = std::exchange(late_, std::nullopt);
    std::vector<os::FileDescriptor> opened = late->open();
    if (opened.empty()) {
      late_ = std::move(late);
      lastArrival_ = Clock::now();
    }
    addListeners(std::move(opened));
  }

  void addListeners(std::vector<os::FileDescriptor> sockets) {
    for (os::FileDescriptor& socket : sockets) listeners_.emplace_back(*this, std::move(socket));
  }

  // Several, since a listener gets one turn for each pass over thousands of polling clients. But
  // only the first may push out a caller that is still proving the secret.
  void acceptSome(const os::FileDescriptor& listener) {
    while (accept(listener) && unauthenticated_.size() < kMaxUnauthenticated / 2) {
    }
  }

  // Whether a caller was taken.
  bool accept(const os::FileDescriptor& listener) {
    os::FileDescriptor socket;
    try {
      socket = os::tryAccept(listener);
    } catch (const ResourceError&) {
      if (unauthenticated_.empty()) throw;
      drop(*unauthenticated_.begin());
    }
    if (!socket || (os::localAddress(socket).family() == AF_UNSPEC && !os::isSameUser(socket)))
      return false;
    if (unauthenticated_.size() == kMaxUnauthenticated) drop(*unauthenticated_.begin());

    const std::uint64_t key = ++lastKey_;
    StoreSession session(table_, std::bind_front(&Loop::secretFor, this), isBetweenHosts(socket),
                         owner_, job_);
    Client& client =
        clients_.try_emplace(key, *this, key, std::move(socket), std::move(session)).first->second;
    unauthenticated_.insert(key);
    if (!flush(client)) drop(key);
    return true;
  }

  // The file is read when the first caller of another host comes, so a job on one host needs none.
  std::optional<std::string> secretFor(bool isBetweenHosts) {
    if (!secret_.empty() || !isBetweenHosts) return secret_;
    try {
      if (!fileSecret_) fileSecret_ = readSecretFile();
    } catch (const SetupError& error) {
      warnOfRefusal(fmt::format("of another host, since {}", error.what()));
    }
    return fileSecret_;
  }

  // Set-up goes on, since the caller may be no rank. If it is one, this explains the timeout.
  void warnOfRefusal(std::string_view whom) {
    if (std::exchange(hasWarned_, true)) return;
    log(log_, LogLevel::kWarn, "the store on {} refused a caller {}. {}", os::hostName(), whom,
        kSecretRemedy);
  }

  void serve(std::uint64_t key) {
    Client& client = clients_.at(key);
    bool keep = true;
    if (!client.isWriting()) {
      char block[65536];
      const std::optional<std::size_t> got = os::receiveSome(client.socket, block, sizeof block);
      if (!got) client.session.applyOnDisconnectKeys();
      keep = got && client.session.receive({block, *got});
    }
    if (client.session.isRefused() && isBetweenHosts(client.socket)) {
      warnOfRefusal(
          fmt::format("at {}, which has another secret", os::remoteAddress(client.socket).host()));
    }
    if (client.session.clientNumber() != 0) {
      client.lastActive = Clock::now();
      if (unauthenticated_.erase(key) > 0) lastArrival_ = client.lastActive;
      if (late_ && clients_.size() - unauthenticated_.size() >= late_->clients) late_.reset();
    }
    if (!flush(client) || !keep) drop(key);
  }

  static bool flush(Client& client) {
    if (const std::string_view output = client.session.output(); !output.empty()) {
      const std::optional<std::size_t> sent =
          os::sendSome(client.socket, output.data(), output.size());
      if (!sent) {
        client.session.applyOnDisconnectKeys();
        return false;
      }
      client.session.markSent(*sent);
    }
    client.watch.wantOnlyRoom(client.isWriting());
    return true;
  }

  void drop(std::uint64_t key) {
    clients_.erase(key);
    unauthenticated_.erase(key);
  }

  void dropIdleClients() {
    const auto now = Clock::now();
    while (!unauthenticated_.empty() &&
           now - clients_.at(*unauthenticated_.begin()).lastActive > timing::kStoreAuthTimeout) {
      drop(*unauthenticated_.begin());
    }
    if (!closeBy_) return;
    for (auto next = clients_.begin(); next != clients_.end();) {
      const auto& [key, client] = *next++;
      if (client.session.clientNumber() > lastAwaitedClient_ && !client.isWriting()) {
        const std::string reply = encodeStoreMessage(StoreMessageType::kClosing);
        os::sendSome(client.socket, reply.data(), reply.size());
        drop(key);
      } else if (now - client.lastActive > idleTimeout_) {
        drop(key);
      }
    }
  }

  void beginClosing() {
    const auto extra = std::ssize(clients_) * timing::kStoreExtraTimePerClient;
    closeBy_ = Clock::now() + std::min(timeout_, timing::kStoreLinger + extra);
    idleTimeout_ = std::min(timeout_, timing::kStoreIdleTimeout + extra);
    stopWatch_.reset();
    listeners_.clear();
    late_.reset();
    while (!unauthenticated_.empty()) drop(*unauthenticated_.begin());
    const MutexLock lock(mutex_);
    lastAwaitedClient_ = std::max(clientsAtLastSet_, clientsAtLastRead_);
  }

  const unsigned generation_ = os::forkGeneration();
  const std::string secret_;
  const std::chrono::milliseconds timeout_;
  const LogLevel log_;
  const launch::JobIdentity job_;
  const StoreOwner owner_ = thisProcessAsOwner();
  StoreTable table_;

  Mutex mutex_;
  std::exception_ptr error_ WIGWAG_GUARDED_BY(mutex_);
  // The `clientsBefore` of the values that this side last set and last read. See ~StoreServer.
  std::uint64_t clientsAtLastSet_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::uint64_t clientsAtLastRead_ WIGWAG_GUARDED_BY(mutex_) = 0;

  // Only the server's thread uses these, once it runs.
  connect::Poller poller_;
  std::list<Listener> listeners_;
  std::optional<LateListeners> late_;
  std::optional<std::string> fileSecret_;
  bool hasWarned_ = false;
  Clock::time_point lastArrival_ = Clock::now();
  std::map<std::uint64_t, Client> clients_;  // by keys from 1, in order of arrival
  std::set<std::uint64_t> unauthenticated_;
  std::uint64_t lastKey_ = 0;
  std::uint64_t lastAwaitedClient_ = 0;
  std::optional<Deadline> closeBy_;
  std::chrono::milliseconds idleTimeout_{};  // set with it

  const os::FileDescriptor stop_;
  std::optional<connect::Poller::Watch> stopWatch_;
  std::thread thread_;
};

StoreServer::StoreServer(std::vector<os::FileDescriptor> listeners, const Options& options,
                         const launch::JobIdentity& job, std::optional<LateListeners> late)
    : loop_(std::make_unique<Loop>(std::move(listeners), options, job, std::move(late))) {}

StoreServer::~StoreServer() {
  // In a forked child there is no thread to join.
  if (loop_->isInherited()) std::ignore = loop_.release();
}

void StoreServer::set(const std::string& key, const std::string& value) {
  checkStoreLimits(key, value);
  loop_->set(key, value);
}

std::optional<std::string> StoreServer::get(const std::string& key) {
  checkStoreLimits(key);
  return loop_->get(key);
}

}  // namespace wigwag::detail::stores
