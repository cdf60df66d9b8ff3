#include "communicator/group.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "communicator/engines/executor.h"
#include "communicator/engines/on_demand_executor.h"
#include "communicator/engines/shm_operation.h"
#include "communicator/engines/solo_operation.h"
#include "communicator/p2p/tag_matcher.h"
#include "communicator/progress/call_queue.h"
#include "communicator/setup/member_exchange.h"
#include "communicator/setup/setup.h"
#include "communicator/setup/store_setup.h"
#include "core/options_check.h"
#include "core/os/system.h"

namespace wigwag::detail::communicator {

Communicator Group::form(const setup::GroupInitArgs& args, const Options& options) {
  checkOptions(options);
  if (args.size < 1 || args.rank < 0 || args.rank >= args.size) {
    throw ArgumentError(fmt::format("a group of {} has no rank {}", args.size, args.rank));
  }
  return Communicator(std::make_unique<Group>(setup::agreeOnGroup(args, options), options));
}

Communicator Group::formAt(const setup::StoreInitArgs& args, const Options& options) {
  checkOptions(options);
  return Communicator(std::make_unique<Group>(setup::agreeAtStore(args, options), options));
}

void Group::refuseUse(const Group* group) {
  throw ArgumentError(
      group == nullptr
          ? "this communicator has been moved from"
          : "a forked child cannot use its parent's communicator; it may form one of its own");
}

Group::Group(setup::GroupResources resources, Options options)
    : membership_(std::move(resources.membership)),
      health_(membership_->health()),
      options_(std::move(options)),
      topology_(std::move(resources.topology)),
      grant_(std::move(resources.grant)),
      reservations_(std::move(resources.reservations)) {
  health_->shrinkAgreement().noteFormed();
  Context& context = *membership_->context();
  const HostWorkspace workspace{grant_.bytes()};
  std::unique_ptr<engines::Operation> operation;
  if (size() == 1) {
    operation = std::make_unique<engines::SoloOperation>();
  } else if (workspace.bytes == engines::OnDemandExecutor::kWorkspace.bytes) {
    operation =
        std::make_unique<engines::OnDemandExecutor>(context, *health_, topology_, options_.log);
  } else if (resources.shmBuffer.data() != nullptr) {
    operation = std::make_unique<engines::ShmOperation>(
        engines::ShmBuffer(std::move(resources.shmBuffer), rank(), size(), workspace.slotBytes(),
                           context.engine()->doorbell(), resources.caches),
        context.peerMappings(), *health_, options_);
  } else {
    operation = std::make_unique<engines::Executor>(context, *health_, topology_,
                                                    workspace.scratchBytes(), options_.log);
  }
  calls_ = std::make_shared<progress::CallQueue>(
      context.engine(), health_, options_.interruptCheck,
      std::make_unique<progress::CallRunner>(*health_, std::move(operation),
                                             workspace.fusionBytes()));
  tagMatcher_ = std::make_shared<p2p::TagMatcher>(context, health_, options_, resources.caches);
}

Group::~Group() {
  drain();
  health_->printUnreportedErrors();
  tagMatcher_->close();
  calls_->close();
}

void Group::drain() noexcept {
  do {  // a callback of either may add work to the other
    calls_->drain();
    tagMatcher_->drain();
  } while (calls_->hasWork());
}

Context& Group::context() const noexcept { return *membership_->context(); }

MemoryBudget& Group::budget() const noexcept { return context().budget(); }

std::string_view Group::transportTo(int other) const {
  return context().mesh().providerFor(roster().member(other)).name();
}

Options Group::currentOptions() const {
  Options options = options_;
  options.timeout = health_->timeout();
  return options;
}

std::vector<int> Group::allRanks() const {
  std::vector<int> ranks(roster().members.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Communicator Group::subgroup(std::span<const int> ranks) {
  const auto refuse = [&](const std::string& fault) {
    throw ArgumentError(fmt::format("subgroup on {}: {}", roster().describeSelf(), fault));
  };
  std::set<int> seen;
  for (const int member : ranks) {
    if (member < 0 || member >= size())
      refuse(fmt::format("the list holds {}, but ranks go from 0 to {}", member, size() - 1));
    if (!seen.insert(member).second) refuse(fmt::format("the list holds {} twice", member));
  }
  if (!seen.contains(rank())) refuse("this rank is not in the list; only members call it");
  return formAmong(ranks, roster().label.ofSubgroup(ranks));
}

Communicator Group::formAmong(std::span<const int> ranks, setup::GroupLabel label) {
  health_->check("subgroup");
  Communicator group =
      form({.exchange = setup::exchangeAmong(*tagMatcher_, rank(), ranks, health_->timeout()),
            .rank = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin()),
            .size = static_cast<int>(ranks.size()),
            .context = membership_->context(),
            .label = std::move(label)},
           currentOptions());
  if (health_->areErrorsReported()) of(group).health_->markErrorsReported();
  return group;
}

std::optional<Communicator> Group::split(int colour, int key) {
  if (colour < 0 && colour != kNoColour) {
    throw ArgumentError(
        fmt::format("split on {}: the colour is {}, but must be kNoColour or at least 0",
                    roster().describeSelf(), colour));
  }
  std::vector<std::array<int, 2>> choices(roster().members.size(), {colour, key});
  const Buffer all = std::span(choices);
  call::Call call = callBuilder().build(
      {.collective = Collective::kAllgather, .input = callBuilder().ownPartOf(all), .output = all});
  call.signature.form = call::Form::kSplit;
  calls_->run(call);
  if (colour == kNoColour) return std::nullopt;

  const auto choiceOf = [&](int member) { return choices[static_cast<std::size_t>(member)]; };
  std::vector<int> ranks = allRanks();
  std::erase_if(ranks, [&](int member) { return choiceOf(member)[0] != colour; });
  std::ranges::stable_sort(ranks, {}, choiceOf);
  return subgroup(ranks);
}

Communicator Group::duplicate() {
  Communicator copy = formAmong(allRanks(), roster().label.ofGpuGroup());
  of(copy).health_->markErrorsReported();
  of(copy).parentFailure_ = health_->onFailure([health = of(copy).health_](fault::Failure failure) {
    failure.firstFailedCall = fault::kNever;  // each group numbers its own calls
    health->fail(std::move(failure));
  });
  return copy;
}

os::SharedMemory Group::shareOnHost(std::size_t bytes) {
  const std::vector<int> ranks = allRanks();
  const Communicator::Exchange exchange =
      setup::exchangeAmong(*tagMatcher_, rank(), ranks, health_->timeout());
  const std::uint64_t key = mix(mix(roster().id, 0), ++blocksShared_);
  std::optional<setup::SharedBlock> block;
  os::SharedMemory memory;
  setup::allOrNone(exchange, rank(), [&] {
    block.emplace(context().mesh(), *health_, topology_, key, bytes, schedule::Extent{0, bytes});
    return std::string();
  });
  setup::allOrNone(exchange, rank(), [&] {
    memory = block->map([this] {
      health_->failIfAnyDied();
      health_->check("set-up");
    });
    return std::string();
  });
  return memory;
}

}  // namespace wigwag::detail::communicator
