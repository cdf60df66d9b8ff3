#include "transport/dial.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/socket.h"

namespace wigwag::detail {
namespace {

constexpr int kMostTicksBetweenTries = 10;
constexpr long kTicksOfLittleHope = 20;

bool hasOutsideAddress(const Endpoint& endpoint, int family) {
  return std::ranges::any_of(endpoint.addresses, [&](const SocketAddress& address) {
    return address.family() == family && !address.isLoopback();
  });
}

}  // namespace

Dial::Dial(const DialContext& context, Endpoint target, const std::vector<SocketAddress>& addresses,
           Purpose purpose, std::uint64_t key)
    : context_(context),
      target_(std::move(target)),
      purpose_(purpose),
      key_(key),
      attempts_(addresses.size()),
      ticksLeft_(context.patience / kTick) {
  for (std::size_t index = 0; index < addresses.size(); ++index) {
    attempts_[index].address = addresses[index];
    attempts_[index].ticksToWait = index == 0 ? 0 : static_cast<int>(index) + 1;
  }
  // No call from the other side is to be hoped for.
  if (!familyMismatch().empty()) ticksLeft_ = std::min(ticksLeft_, kTicksOfLittleHope);
}

std::optional<Dial::Answer> Dial::advance(bool isTick) {
  if (shortage_) std::rethrow_exception(shortage_);
  if (answer_) return std::exchange(answer_, std::nullopt);
  if (hasAsked() || isRefused_) return std::nullopt;
  if (isTick && !isAnyConnected()) --ticksLeft_;
  bool isAnyOpen = false;
  for (Attempt& attempt : attempts_) {
    if (isTick) --attempt.ticksToWait;
    const bool isNextInLine = attempt.hello.empty() && !isAnyOpen;
    if (!attempt.channel && (attempt.ticksToWait <= 0 || isNextInLine)) start(attempt);
    isAnyOpen = isAnyOpen || attempt.channel;
  }
  return std::nullopt;
}

void Dial::start(Attempt& attempt) {
  attempt.hello = makeHello(target_);
  const bool isTcp = attempt.address.family() != AF_UNIX;
  FileDescriptor socket = startConnect(attempt.address);
  if (!socket) {
    const int error = errno;
    return fail(attempt, std::generic_category().message(error), error);
  }
  if (!isTcp && !isSameUser(socket)) return fail(attempt, "another user listens there");
  attempt.isBacklogged = false;
  attempt.channel = std::make_unique<Channel>(
      context_.poller,
      makeConduit(std::move(socket), isTcp ? context_.tls : nullptr, Tls::Side::kCaller), isTcp);
  attempt.channel->onReadable([this, &attempt] { read(attempt); });
  attempt.channel->send(FrameType::kHello, attempt.hello);
}

void Dial::read(Attempt& attempt) noexcept {
  try {
    try {
      auto frame = attempt.channel->receive(kMaxHandshakeBytes, asking_ == &attempt);
      if (frame) handle(attempt, std::move(*frame));
    } catch (const ResourceError&) {
      throw;
    } catch (const ConduitEnded& end) {
      fail(attempt, end.what(), end.error());
    } catch (const Error& error) {
      fail(attempt, error.what());
    }
  } catch (...) {
    shortage_ = std::current_exception();
  }
}

void Dial::handle(Attempt& attempt, Frame frame) {
  if (!hasAsked() && frame.type == FrameType::kChallenge) {
    std::string request;
    try {
      request = makeRequest(target_, attempt.hello, frame.payload, {purpose_, key_, context_.self},
                            attempt.channel->binding());
    } catch (const Error&) {
      loseHope();
      throw;
    }
    for (Attempt& other : attempts_) {
      if (&other != &attempt) other.channel.reset();
    }
    asking_ = &attempt;
    attempt.channel->send(FrameType::kRequest, request);
  } else if (hasAsked() && frame.type == FrameType::kAccepted) {
    answer_ = {std::move(attempt.channel), attempt.address, std::move(frame.file)};
    answer_->channel->onReadable([] {});
  } else if (hasAsked() && frame.type == FrameType::kCrossed) {
    ++attempt.failures;  // its own call is on the way, so there is no hurry to try again
    fail(attempt, "it is dialling this rank");
  } else if (frame.type == FrameType::kRefused) {
    // Before the proofs, it may be anyone's word, and says nothing about the other addresses.
    isRefused_ = hasAsked();
    fail(attempt, isRefused_ ? frame.payload : "another rank or job listens there");
  } else {
    throw Error("it speaks another protocol");
  }
}

void Dial::fail(Attempt& attempt, std::string why, int error) {
  attempt.channel.reset();
  if (asking_ == &attempt) asking_ = nullptr;
  attempt.failure = std::move(why);
  attempt.isBacklogged = error == EAGAIN && attempt.address.family() == AF_UNIX;
  // The second try follows at once: it tells a peer that has just died from one that dropped us.
  attempt.ticksToWait = std::min(attempt.failures++, kMostTicksBetweenTries);
  if (error == ECONNREFUSED && target_.networkKey == context_.self.networkKey) isGone_ = true;
  if (error != EPROTO) return;
  hasTlsFailed_ = true;
  loseHope();
}

// Certificates and secrets will not mend, but another address may yet lead to the right rank.
void Dial::loseHope() {
  ticksLeft_ = std::min(ticksLeft_, kTicksOfLittleHope + std::ssize(attempts_));
}

bool Dial::isAnyConnected() const {
  return hasAsked() || std::ranges::any_of(attempts_, [](const Attempt& attempt) {
           return attempt.isBacklogged || (attempt.channel && attempt.channel->isConnected());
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

std::string Dial::report() const {
  if (isGone_) return "it no longer listens, so its process has ended or has left the job";
  if (attempts_.empty()) {
    return "it has no address that other hosts can dial. Check its interfaces, or set "
           "WIGWAG_ADVERTISE";
  }
  std::string text;
  for (const Attempt& attempt : attempts_) {
    const bool isFirstTry = attempt.channel && attempt.failures == 0;
    text += fmt::format("{}{} ({})", text.empty() ? "tried " : ", ", attempt.address.toString(),
                        isFirstTry ? "timed out" : attempt.failure);
  }
  if (hasTlsFailed_) {
    return text +
           ". Each rank's WIGWAG_TLS_CERTIFICATE must descend from the other's "
           "WIGWAG_TLS_AUTHORITY";
  }
  if (isRefused_ || target_.networkKey == context_.self.networkKey) return text;
  const std::string mismatch = familyMismatch();
  return text + ". " +
         (mismatch.empty() ? "Behind a firewall, open a range and set WIGWAG_PORTS" : mismatch);
}

void Dial::sayGoodbye() noexcept {
  Channel* channel = hasAsked() ? asking_->channel.get() : nullptr;
  try {
    if (channel != nullptr) channel->send(FrameType::kGoodbye);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it will pass for a death
  }
}

}  // namespace wigwag::detail
