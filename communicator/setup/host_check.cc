#include "communicator/setup/host_check.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <string>
#include <vector>

#include "communicator/setup/setup.h"
#include "core/crypto/hmac.h"
#include "core/wire.h"
#include "rendezvous/stores/secret_file.h"

namespace wigwag::detail::setup {
namespace {

constexpr std::string_view kMemberRole = "group member";

// The nonces make a proof good for this set-up only. It also covers the prover's place, so that one
// which a rank of this host gave cannot be shown as that of another host.
std::string transcriptFor(std::span<const PeerInfo> infos, const PeerInfo& prover) {
  WireWriter writer;
  for (const PeerInfo& info : infos) writer.put(info.nonce);
  return writer.put(prover.rank).put(prover.endpoint.networkKey).bytes();
}

}  // namespace

std::string secretForOtherHosts(const Options& options) try {
  return options.secret.empty() ? stores::readSecretFile() : options.secret;
} catch (const SetupError& error) {
  throw SetupError(fmt::format(
      "set-up: the launcher says that this job is on one host, so ranks of other hosts or "
      "containers need a secret, but {}. {}",
      error.what(), stores::kSecretRemedy));
}

void refuseOtherHost(int ownRank, int rank, std::string_view name) {
  throw SetupError(
      fmt::format("set-up on rank {}: the launcher says that this job is on one host, but {} is on "
                  "another host or in another container, and does not share this rank's secret. {}",
                  ownRank, name, stores::kSecretRemedy),
      {rank});
}

void requireSecretOfOtherHosts(const Communicator::Exchange& exchange,
                               std::span<const PeerInfo> infos, const PeerInfo& own,
                               const Options& options) {
  const auto isOfAnotherHost = [&](const PeerInfo& info) {
    return info.endpoint.networkKey != own.endpoint.networkKey;
  };
  if (std::ranges::none_of(infos, isOfAnotherHost)) return;

  std::string secret;
  const std::vector<std::string> proofs = allOrNone(exchange, own.rank, [&] {
    secret = secretForOtherHosts(options);
    return WireWriter().put(crypto::prove(secret, kMemberRole, transcriptFor(infos, own))).bytes();
  });
  // In a round of its own, so that ranks which find nothing wrong hear of those that do.
  allOrNone(exchange, own.rank, [&] {
    for (const PeerInfo& info : infos) {
      const auto proof =
          WireReader(proofs[static_cast<std::size_t>(info.rank)]).get<crypto::Proof>();
      if (!isOfAnotherHost(info) ||
          crypto::verify(proof, secret, kMemberRole, transcriptFor(infos, info)))
        continue;
      refuseOtherHost(own.rank, info.rank, identifyRank(info.rank, info.endpoint));
    }
    return std::string();
  });
}

}  // namespace wigwag::detail::setup
