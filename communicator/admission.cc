#include "communicator/admission.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "core/crypto/cipher.h"
#include "core/crypto/hmac.h"
#include "core/names.h"
#include "core/options_check.h"
#include "core/os/system.h"
#include "core/wait.h"
#include "core/wire.h"
#include "rendezvous/stores/secret_file.h"

namespace wigwag::detail::communicator {
namespace {

constexpr const char* kPrefix = "wigwag-grow/";
constexpr const char* kInvitationKey = "invitation";
constexpr const char* kAnswerKey = "answer";

struct Invitation {
  std::uint64_t nonce = 0;
  int members = 0;
  int count = 0;
  bool hasExpired = false;
  std::vector<std::uint64_t> tickets{};  // of those admitted, by rank

  bool isFull() const { return std::ssize(tickets) == count; }
  bool isOpen() const { return !isFull() && !hasExpired; }

  std::string serialise() const {
    WireWriter writer;
    writer.put(nonce).put(members).put(count).put<std::uint8_t>(hasExpired);
    for (const std::uint64_t ticket : tickets) writer.put(ticket);
    return writer.bytes();
  }

  static Invitation parse(std::string_view bytes) {
    WireReader reader(bytes);
    Invitation invitation{reader.get<std::uint64_t>(), reader.get<int>(), reader.get<int>(),
                          reader.get<std::uint8_t>() != 0};
    while (!reader.atEnd()) invitation.tickets.push_back(reader.get<std::uint64_t>());
    return invitation;
  }
};

struct Answer {
  std::uint64_t invitation = 0;
  std::uint64_t ticket = 0;
};

void invite(Store& store, Invitation& invitation, const Options& options) {
  Deadline nextWrite;
  for (Waiter waiter(deadlineAfter(options.timeout), options.interruptCheck,
                     timing::kAdmissionPoll);
       ; waiter.pause()) {
    const std::optional<std::string> bytes = store.get(kAnswerKey);
    const Answer answer = bytes ? WireReader(*bytes).get<Answer>() : Answer{};
    const bool isNew = answer.invitation == invitation.nonce &&
                       std::ranges::count(invitation.tickets, answer.ticket) == 0;
    if (isNew) invitation.tickets.push_back(answer.ticket);
    invitation.hasExpired = !invitation.isFull() && waiter.expired();
    // Also with no change, which shows a newcomer with another secret that the invitation is live.
    if (isNew || invitation.hasExpired || Clock::now() >= nextWrite) {
      nextWrite = Clock::now() + timing::kInvitationInterval;
      store.set(kInvitationKey, invitation.serialise());
    }
    if (!invitation.isOpen()) return;
  }
}

// Rank 0 ends the wait for all, so that they fail together.
void awaitEndOf(Invitation& invitation, Store& store, const Options& options) {
  const Deadline deadline = deadlineAfter(options.timeout) + timing::kSubgroupLeaderGrace;
  for (Waiter waiter(deadline, options.interruptCheck, timing::kStorePoll);; waiter.pause()) {
    const std::optional<std::string> bytes = store.get(kInvitationKey);
    if (bytes && Invitation::parse(*bytes).nonce == invitation.nonce)
      invitation = Invitation::parse(*bytes);
    if (!invitation.isOpen()) return;
    if (waiter.expired()) {
      throw SetupError(
          "grow: rank 0 did not finish admitting the newcomers at this rank's store. All members "
          "need the same store, secret and timeout.",
          {0});
    }
  }
}

std::string secretOf(const Options& options) try {
  return options.secret.empty() ? stores::readSecretFile() : options.secret;
} catch (const SetupError& error) {
  throw SetupError(fmt::format("a group admits only newcomers that share its secret, but {}. {}",
                               error.what(), stores::kSecretRemedy));
}

class EncryptedStore final : public Store {
 public:
  EncryptedStore(std::shared_ptr<Store> store, std::string secret, std::uint64_t nonce = 0)
      : store_(std::move(store)), secret_(std::move(secret)), nonce_(nonce) {}

  void set(const std::string& key, const std::string& value) override {
    use([&] { store_->set(kPrefix + key, crypto::encrypt(cipherKeyOf(key), value)); });
  }

  std::optional<std::string> get(const std::string& key) override {
    return open(key, getEncrypted(key));
  }

  std::optional<std::string> getEncrypted(const std::string& key) {
    std::optional<std::string> value;
    use([&] { value = store_->get(kPrefix + key); });
    return value;
  }

  std::optional<std::string> open(const std::string& key,
                                  const std::optional<std::string>& bytes) const {
    return bytes ? crypto::decrypt(cipherKeyOf(key), *bytes) : std::nullopt;
  }

 private:
  // A store may throw anything, and that must fail only the grow.
  static void use(const std::function<void()>& request) try { request(); } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw SetupError(fmt::format("the store for growing the group has failed: {}", error.what()));
  }

  // One for each key of the store, so that a value cannot be moved to another.
  crypto::CipherKey cipherKeyOf(const std::string& key) const {
    return crypto::prove(secret_, "grow", WireWriter().put(nonce_).bytes() + key);
  }

  const std::shared_ptr<Store> store_;
  const std::string secret_;
  const std::uint64_t nonce_;
};

}  // namespace

Admission::Admission(std::shared_ptr<Store> store, const Options& options)
    : store_(std::move(store)), secret_(secretOf(options)), options_(options) {}

std::shared_ptr<Store> Admission::storeFor(const Place& place) const {
  return std::make_shared<EncryptedStore>(store_, secret_, place.nonce);
}

void Admission::admit(const Place& place, int count) const {
  EncryptedStore store(store_, secret_);
  Invitation invitation{place.nonce, place.size - count, count};
  place.rank == 0 ? invite(store, invitation, options_) : awaitEndOf(invitation, store, options_);
  if (invitation.isFull()) return;
  throw SetupError(
      fmt::format("grow on rank {}: {} of {} newcomers came within {} ({}). They must call join "
                  "with the same store and secret.",
                  place.rank, invitation.tickets.size(), count, describeSeconds(options_.timeout),
                  TimeoutNames(options_).of(options_.timeout)));
}

Admission::Place Admission::awaitPlace(Deadline deadline) const {
  EncryptedStore store(store_, secret_);
  const std::uint64_t ticket = os::randomId();
  const std::optional<std::string> atFirst = store.getEncrypted(kInvitationKey);
  Waiter waiter(deadline, options_.interruptCheck, timing::kAdmissionPoll);
  for (; !waiter.expired(); waiter.pause()) {
    const std::optional<std::string> encrypted = store.getEncrypted(kInvitationKey);
    const std::optional<std::string> bytes = store.open(kInvitationKey, encrypted);
    if (!bytes && encrypted && encrypted != atFirst) {
      throw SetupError(
          fmt::format("join: the group at this store does not share this process's "
                      "secret. {}",
                      stores::kSecretRemedy));
    }
    if (!bytes) continue;
    const Invitation invitation = Invitation::parse(*bytes);
    const auto place = std::ranges::find(invitation.tickets, ticket);
    if (place != invitation.tickets.end() && invitation.isFull()) {
      return {invitation.members + static_cast<int>(place - invitation.tickets.begin()),
              invitation.members + invitation.count, invitation.nonce};
    }
    if (place == invitation.tickets.end() && invitation.isOpen())
      store.set(kAnswerKey, WireWriter().put(Answer{invitation.nonce, ticket}).bytes());
  }
  throw SetupError(
      fmt::format("join: no group admitted this process within {} ({}). "
                  "Its members must call grow with the same store.",
                  describeSeconds(options_.timeout), TimeoutNames(options_).of(options_.timeout)));
}

}  // namespace wigwag::detail::communicator
