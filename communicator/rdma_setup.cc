#include "communicator/rdma_setup.h"

#include <fmt/core.h>

#include <utility>

#include "core/log.h"

namespace wigwag::detail {
namespace {

constexpr std::size_t kShareOfMemory = 4;

// The rings hold their grant for as long as they live.
Rdma::Rings pinRings(Rdma& rdma, Rdma::Peers peers, MemoryBudget& budget) {
  const Rdma::Need need = rdma.needFor(peers);
  MemoryBudget::Grant grant = budget.grant(need.preferred, need.least, kShareOfMemory);
  const Rdma::Rings rings = rdma.pinRings(peers, grant.bytes());
  return {std::make_shared<std::pair<MemoryBudget::Grant, Rdma::Rings>>(std::move(grant), rings),
          rings.get()};
}

}  // namespace

std::string RdmaSetup::prepare(std::span<const Endpoint> members) {
  const bool isForced = options_.transport == Transport::kVerbs;
  if (!isForced && options_.transport != Transport::kAuto) return {};
  const Endpoint self = context_.mesh().self();
  for (const Endpoint& member : members) {
    if (isForced ? member.id != self.id : member.hostKey != self.hostKey) {
      peers_.push_back(member.id);
    }
  }
  Rdma& rdma = context_.mesh().rdma();
  peers_ = rdma.unsettled(peers_);
  try {
    if (!peers_.empty()) rings_ = pinRings(rdma, peers_, context_.budget());
    return {};
  } catch (const ArgumentError& error) {
    throw SetupError(error.what());
  } catch (const ResourceError& error) {
    if (isForced) throw;
    return error.what();
  } catch (const Error& error) {
    if (isForced) throw SetupError(fmt::format("WIGWAG_TRANSPORT is verbs, but {}", error.what()));
    return error.what();
  }
}

void RdmaSetup::hear(int rank, const std::string& objection) {
  if (objection.empty() || !objection_.empty()) return;
  objection_ = fmt::format("on rank {}, {}", rank, objection);
}

void RdmaSetup::settle() {
  if (peers_.empty()) return;
  if (!objection_.empty()) {
    rings_.reset();
    log(options_.log, LogLevel::kInfo, "hosts are joined by TCP, not RDMA: {}", objection_);
  }
  context_.mesh().rdma().settle(peers_, rings_, objection_);
}

}  // namespace wigwag::detail
