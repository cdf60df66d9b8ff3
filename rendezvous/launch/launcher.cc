#include "rendezvous/launch/launcher.h"

#include <fmt/core.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/crypto/hmac.h"
#include "core/os/system.h"
#include "core/timing.h"
#include "rendezvous/bootstrap/rendezvous_keys.h"
#include "rendezvous/launch/job.h"
#include "rendezvous/stores/store_client.h"
#include "rendezvous/stores/store_server.h"

namespace wigwag::detail::launch {
namespace {

os::SocketAddress socketOf(const std::string& job) {
  return os::SocketAddress::abstractUnix(
      fmt::format("wigwag-store-{}-{:.32}", geteuid(), crypto::hexDigest(job)));
}

// The Unix socket that the ranks on rank 0's host try first, so that a job which turns out to be on
// one host opens no port to the network. A job whose MASTER_ADDR is loopback needs none.
std::optional<os::SocketAddress> localSocketOf(const LaunchInfo& job) {
  if (!job.localName.empty()) return socketOf(job.localName);
  const std::optional<os::SocketAddress> number = os::SocketAddress::parse(job.host, job.port);
  if (number ? number->isLoopback() : os::isLocalhost(job.host)) return std::nullopt;
  return socketOf(fmt::format("{} {}", job.host, job.port));
}

// Opens the listeners of rank 0's store: at a Unix socket, or else at the job's port.
//
// Rank 0 waits for an address in one case: its job has an identity, and the address is held by the
// store of another job, which this job's ranks will not join, and which closes when its set-up
// ends.
class StoreListener {
 public:
  StoreListener(LaunchInfo job, const Options& options, std::optional<os::SocketAddress> socket)
      : job_(std::move(job)),
        socket_(socket),
        secret_(options.secret),
        deadline_(deadlineAfter(options.timeout)) {}

  // Returns none if the address is worth waiting for and the timeout is not past. Throws
  // SetupError.
  std::vector<os::FileDescriptor> tryOpen() {
    try {
      return listen();
    } catch (const stores::AddressInUse& inUse) {
      const stores::StoreAddress address = holderOf(inUse.address());
      const std::optional<JobIdentity> holder =
          stores::jobServedAt(address, timing::kStoreAnswerTime);
      const bool mayWait = job_.identity.hasFields() && Clock::now() < deadline_;
      if (!holder) {
        // It may have been a store that has just closed.
        if (mayWait && ++unanswered_ < kMaxUnansweredProbes) return {};
        fail(inUse, "");
      }
      unanswered_ = 0;
      if (!holder->differsFrom(job_.identity)) {
        reportDuplicate(address);
        fail(inUse, " Rank 0 was given to more than one process, or two jobs have this address.");
      }
      if (mayWait) return {};
      fail(inUse, fmt::format(" The store of another job ({}) is there.", holder->describe()));
    }
  }

  std::vector<os::FileDescriptor> open(const Options& options) {
    for (Waiter waiter = stores::storeWaiter(options);; waiter.pause()) {
      if (auto listeners = tryOpen(); !listeners.empty()) return listeners;
    }
  }

 private:
  static constexpr int kMaxUnansweredProbes = 3;

  std::vector<os::FileDescriptor> listen() const {
    if (socket_) return stores::listenAt(*socket_);
    // Some Kubernetes operators give rank 0 alone "localhost", and the others its real name.
    if (job_.spread == LaunchInfo::Spread::kSeveralHosts && os::isLocalhost(job_.host))
      return stores::listenEverywhere(job_.port);
    return stores::listenAs(job_.host, job_.port);
  }

  // Where to probe the program that holds `taken`. If that is the wildcard address, the program may
  // listen on any one interface, so both MASTER_ADDR and loopback are tried.
  stores::StoreAddress holderOf(const os::SocketAddress& taken) const {
    if (socket_ || taken != os::SocketAddress::any(taken.family(), job_.port))
      return stores::StoreAddress(taken);
    return {job_.host, job_.port, os::SocketAddress::loopback(taken.family(), job_.port)};
  }

  // The other rank 0 cannot tell this job's ranks from its own, so its set-up must fail too.
  void reportDuplicate(const stores::StoreAddress& address) const {
    Options options;  // has no interruptCheck, since this may be the store's thread
    options.timeout = timing::kStoreAnswerTime;
    options.secret = secret_;
    try {
      bootstrap::RendezvousKeys keys(
          std::make_shared<stores::StoreClient>(address, options, job_.identity));
      for (Waiter waiter = stores::storeWaiter(options); !waiter.expired(); waiter.pause()) {
        // It takes a query in its own name for that of a duplicate, unless that was there first.
        if (keys.readRecord(0)) return keys.publishQuery({.id = os::randomId(), .asker = 0});
      }
    } catch (const SetupError&) {
      // That store has closed, or has another secret. Either way it admits no rank of this job.
    }
  }

  [[noreturn]] void fail(const stores::AddressInUse& inUse, std::string_view reason) const {
    throw SetupError(fmt::format("set-up on rank 0: {}. {}{}", inUse.what(),
                                 job_.localName.empty() ? "Choose another MASTER_PORT."
                                                        : "Is another rank 0 of this job running?",
                                 reason),
                     {0});
  }

  LaunchInfo job_;
  std::optional<os::SocketAddress> socket_;
  std::string secret_;
  Deadline deadline_;
  int unanswered_ = 0;
};

std::shared_ptr<Store> serveStore(const LaunchInfo& job, const Options& options) {
  std::optional<os::SocketAddress> local = localSocketOf(job);
  if (job.spread == LaunchInfo::Spread::kSeveralHosts) local.reset();
  std::vector<os::FileDescriptor> listeners = StoreListener(job, options, local).open(options);

  std::optional<stores::LateListeners> late;
  if (local && job.spread == LaunchInfo::Spread::kUnknown && job.localName.empty()) {
    late = stores::LateListeners{
        static_cast<std::size_t>(job.size - 1),
        [port = StoreListener(job, options, std::nullopt)]() mutable { return port.tryOpen(); }};
  }
  return std::make_shared<stores::StoreServer>(std::move(listeners), options, job.identity,
                                               std::move(late));
}

std::shared_ptr<Store> openStore(const LaunchInfo& job, const Options& options) {
  if (job.size == 1) return std::make_shared<MemoryStore>();
  if (job.rank == 0) return serveStore(job, options);

  const stores::StoreAddress destination =
      job.localName.empty() ? stores::StoreAddress(job.host, job.port, localSocketOf(job))
                            : stores::StoreAddress(socketOf(job.localName));
  return std::make_shared<stores::StoreClient>(destination, options, job.identity, 0);
}

}  // namespace

Launch launchFromEnvironment(const Options& options) {
  const LaunchInfo job = jobFromEnvironment();
  os::raiseDescriptorLimit();  // rank 0's store takes one for each rank
  return {job.rank, job.size, openStore(job, options)};
}

}  // namespace wigwag::detail::launch
