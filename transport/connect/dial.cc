#include "transport/connect/dial.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/os/socket.h"
#include "transport/connect/tcp_socket.h"

namespace wigwag::detail::connect {
namespace {

constexpr int kMostTicksBetweenTries = timing::kDialRetryInterval / timing::kDialTick;
constexpr long kShortTimeoutTicks = timing::kRefusedDialTimeout / timing::kDialTick;

bool hasOutsideAddress(const Endpoint& endpoint, int family) {
  return std::ranges::any_of(endpoint.addresses, [&](const os::SocketAddress& address) {
    return address.family() == family && !address.isLoopback();
  });
}

}  // namespace

Dial::Dial(const DialContext& context, Endpoint target,
           const std::vector<os::SocketAddress>& addresses, Purpose purpose, std::uint64_t key)
    : context_(context),
      target_(std::move(target)),
      purpose_(purpose),
      key_(key),
      attempts_(addresses.size()),
      ticksLeft_(context.timeout / timing::kDialTick) {
  for (std::size_t index = 0; index < addresses.size(); ++index) {
    attempts_[index].address = addresses[index];
    attempts_[index].ticksToWait = index == 0 ? 0 : static_cast<int>(index) + 1;
  }
  // The other side cannot dial this one either.
  if (!familyMismatch().empty()) ticksLeft_ = std::min(ticksLeft_, kShortTimeoutTicks);
}

void Dial::waitOutOutage() {
  if (!attempts_.empty() && familyMismatch().empty())
    ticksLeft_ = std::max<long>(ticksLeft_, context_.outageTimeout / timing::kDialTick);
}

std::optional<Dial::Result> Dial::advance(bool isTick) {
  if (shortage_) std::rethrow_exception(shortage_);
  if (result_) return std::exchange(result_, std::nullopt);
  for (Attempt& attempt : attempts_) {
    if (isTick && attempt.connection) dropIfSilent(attempt);
  }
  if (hasSentRequest() || isRefused_) return std::nullopt;
  if (isTick && !isAnyConnected()) --ticksLeft_;
  bool isAnyOpen = false;
  for (Attempt& attempt : attempts_) {
    if (isTick) --attempt.ticksToWait;
    const bool isNextInLine = attempt.hello.empty() && !isAnyOpen;
    if (!attempt.connection && (attempt.ticksToWait <= 0 || isNextInLine)) start(attempt);
    isAnyOpen = isAnyOpen || attempt.connection;
  }
  return std::nullopt;
}

void Dial::dropIfSilent(Attempt& attempt) {
  const FramedSocket& connection = *attempt.connection;
  const os::FileDescriptor& socket = connection.socket();
  const bool isSilent = connection.isConnected()
                            ? isPathSilent(socket) || isBackingOffUncounted(socket)
                            : ++attempt.ticksOpen >= kMostTicksBetweenTries;
  if (!isSilent) return;
  fail(attempt, "timed out");
  attempt.ticksToWait = 0;
}

void Dial::start(Attempt& attempt) {
  attempt.ticksOpen = 0;
  attempt.hello = makeHello(target_);
  const bool isTcp = attempt.address.family() != AF_UNIX;
  os::FileDescriptor socket = os::startConnect(attempt.address);
  if (!socket) {
    const int error = errno;
    return fail(attempt, std::generic_category().message(error), error);
  }
  if (!isTcp && !os::isSameUser(socket)) return fail(attempt, "another user listens there");
  attempt.isBacklogged = false;
  attempt.connection = std::make_unique<FramedSocket>(
      context_.poller,
      makeStream(std::move(socket), isTcp ? context_.tls : nullptr, Tls::Side::kCaller), isTcp);
  attempt.connection->onReadable([this, &attempt] { read(attempt); });
  attempt.connection->send(FrameType::kHello, attempt.hello);
}

void Dial::read(Attempt& attempt) noexcept {
  try {
    try {
      auto frame = attempt.connection->receive(kMaxHandshakeBytes, requesting_ == &attempt);
      if (frame) handle(attempt, std::move(*frame));
    } catch (const ResourceError&) {
      throw;
    } catch (const StreamEnded& end) {
      fail(attempt, end.what(), end.error());
    } catch (const Error& error) {
      fail(attempt, error.what());
    }
  } catch (...) {
    shortage_ = std::current_exception();
  }
}

void Dial::handle(Attempt& attempt, Frame frame) {
  if (!hasSentRequest() && frame.type == FrameType::kChallenge) {
    std::string request;
    try {
      request = makeRequest(target_, attempt.hello, frame.payload, {purpose_, key_, context_.self},
                            attempt.connection->binding());
    } catch (const Error&) {
      shortenTimeout();
      throw;
    }
    for (Attempt& other : attempts_) {
      if (&other != &attempt) other.connection.reset();
    }
    requesting_ = &attempt;
    // From now on, the other side would take an end of file on these for a death.
    attempt.connection->setResetOnClose(purpose_ == Purpose::kControl ||
                                        purpose_ == Purpose::kIdle);
    attempt.connection->send(FrameType::kRequest, request);
  } else if (hasSentRequest() && frame.type == FrameType::kAccepted) {
    result_ = {std::move(attempt.connection), attempt.address, std::move(frame.file)};
    result_->connection->onReadable([] {});
  } else if (hasSentRequest() && frame.type == FrameType::kCrossed) {
    ++attempt.failures;  // its own dial is on the way, so there is no hurry to try again
    fail(attempt, "it is dialling this rank");
  } else if (frame.type == FrameType::kRefused) {
    // Before the proofs, anyone may have sent it, and it says nothing about the other addresses.
    isRefused_ = hasSentRequest();
    fail(attempt, isRefused_ ? frame.payload : "another rank or job listens there");
  } else {
    throw Error("it speaks another protocol");
  }
}

void Dial::fail(Attempt& attempt, std::string why, int error) {
  attempt.connection.reset();
  if (requesting_ == &attempt) requesting_ = nullptr;
  attempt.failure = std::move(why);
  attempt.isBacklogged = error == EAGAIN && attempt.address.family() == AF_UNIX;
  // The second try follows at once: it tells a peer that has just died from one that dropped us.
  attempt.ticksToWait = std::min(attempt.failures++, kMostTicksBetweenTries);
  if (error == ECONNREFUSED) {
    isPortClosed_ = true;
    isGone_ = target_.networkKey == context_.self.networkKey;
    ticksLeft_ = std::min<long>(ticksLeft_, context_.timeout / timing::kDialTick);
  }
  if (error != EPROTO) return;
  hasTlsFailed_ = true;
  shortenTimeout();
}

// A wrong certificate or secret stays wrong, but another address may yet lead to the right rank.
void Dial::shortenTimeout() {
  hasProofFailed_ = true;
  ticksLeft_ = std::min(ticksLeft_, kShortTimeoutTicks + std::ssize(attempts_));
}

bool Dial::isAnyConnected() const {
  return hasSentRequest() || std::ranges::any_of(attempts_, [](const Attempt& attempt) {
           return attempt.isBacklogged || (attempt.connection && attempt.connection->isConnected());
         });
}

std::string Dial::familyMismatch() const {
  const bool ownV4 = hasOutsideAddress(context_.self, AF_INET);
  const bool ownV6 = hasOutsideAddress(context_.self, AF_INET6);
  const bool itsV4 = hasOutsideAddress(target_, AF_INET);
  const bool itsV6 = hasOutsideAddress(target_, AF_INET6);
  if (ownV4 == ownV6 || itsV4 == itsV6 || ownV4 == itsV4) return {};
  return fmt::format("No address family in common: this host has only IPv{}, that one only IPv{}",
                     ownV4 ? 4 : 6, itsV4 ? 4 : 6);
}

std::string Dial::describeAttempts() const {
  std::string text;
  for (const Attempt& attempt : attempts_) {
    const bool isFirstTry = attempt.connection && attempt.failures == 0;
    text += fmt::format("{}{} ({})", text.empty() ? "tried " : ", ", attempt.address.toString(),
                        isFirstTry ? "timed out" : attempt.failure);
  }
  return text;
}

std::string Dial::report() const {
  if (isGone_) return "it no longer listens, so its process has ended or has left the job";
  if (attempts_.empty()) {
    return "it has no address that other hosts can dial. Check its interfaces, or set "
           "WIGWAG_ADVERTISE";
  }
  std::string text = describeAttempts();
  if (hasTlsFailed_) {
    return text +
           ". Each rank's WIGWAG_TLS_CERTIFICATE must be in date, and descend from the other's "
           "WIGWAG_TLS_AUTHORITY";
  }
  if (isRefused_ || target_.networkKey == context_.self.networkKey) return text;
  const std::string mismatch = familyMismatch();
  return text + ". " +
         (mismatch.empty() ? "Behind a firewall, open a range and set WIGWAG_PORTS" : mismatch);
}

void Dial::sayGoodbye() noexcept {
  FramedSocket* connection = hasSentRequest() ? requesting_->connection.get() : nullptr;
  if (connection == nullptr) return;
  connection->setResetOnClose(false);
  try {
    connection->send(FrameType::kGoodbye);
  } catch (const std::bad_alloc&) {  // it will pass for a death
  }
}

}  // namespace wigwag::detail::connect
