#include "communicator/group.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "communicator/arena_operation.h"
#include "communicator/call_queue.h"
#include "communicator/executor.h"
#include "communicator/mailbox.h"
#include "communicator/member_exchange.h"
#include "communicator/setup.h"
#include "communicator/solo_operation.h"
#include "core/options_check.h"
#include "core/system.h"

namespace wigwag::detail {
Communicator Group::form(const Founding& founding, const Options& options) {
  checkOptions(options);
  if (founding.size < 1 || founding.rank < 0 || founding.rank >= founding.size) {
    throw ArgumentError(fmt::format("a group of {} has no rank {}", founding.size, founding.rank));
  }
  return Communicator(std::make_unique<Group>(agreeOnGroup(founding, options), options));
}

void Group::refuseUse(const Group* group) {
  throw ArgumentError(
      group == nullptr
          ? "this communicator has been moved from"
          : "a forked child cannot use its parent's communicator; it may form one of its own");
}

Group::Group(Agreement agreement, Options options)
    : membership_(std::move(agreement.membership)),
      monitor_(membership_->monitor()),
      options_(std::move(options)),
      topology_(std::move(agreement.topology)),
      grant_(std::move(agreement.grant)) {
  Context& context = *membership_->context();
  const Workspace workspace{grant_.bytes()};
  std::unique_ptr<Operation> operation;
  if (size() == 1) {
    operation = std::make_unique<SoloOperation>();
  } else if (agreement.arena.data() != nullptr) {
    operation =
        std::make_unique<ArenaOperation>(Arena(std::move(agreement.arena), rank(), size(),
                                               workspace.slotBytes(), context.engine()->doorbell()),
                                         *monitor_);
  } else {
    operation = std::make_unique<Executor>(context, *monitor_, topology_, workspace.scratchBytes(),
                                           options_.log);
  }
  calls_ = std::make_shared<CallQueue>(
      context.engine(), monitor_, options_.interruptCheck,
      std::make_unique<CallRunner>(*monitor_, std::move(operation), workspace.fusionBytes()));
  mailbox_ = std::make_shared<Mailbox>(context, monitor_, options_.interruptCheck);
}

Group::~Group() {
  drain();
  mailbox_->close();
  calls_->close();
}

void Group::drain() noexcept {
  do {  // a callback of either may add work to the other
    calls_->drain();
    mailbox_->drain();
  } while (calls_->hasWork());
}

Rdma& Group::rdma() const noexcept { return membership_->context()->mesh().rdma(); }

MemoryBudget& Group::budget() const noexcept { return membership_->context()->budget(); }

Options Group::currentOptions() const {
  Options options = options_;
  options.timeout = monitor_->timeout();
  return options;
}

std::vector<int> Group::allRanks() const {
  std::vector<int> ranks(roster().members.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Communicator Group::subgroup(std::span<const int> ranks) {
  const auto refuse = [&](const std::string& fault) {
    throw ArgumentError(fmt::format("subgroup on rank {}: {}", rank(), fault));
  };
  std::set<int> seen;
  for (const int member : ranks) {
    if (member < 0 || member >= size())
      refuse(fmt::format("the list holds {}, but ranks go from 0 to {}", member, size() - 1));
    if (!seen.insert(member).second) refuse(fmt::format("the list holds {} twice", member));
  }
  if (!seen.contains(rank())) refuse("this rank is not in the list; only members call it");
  monitor_->check("subgroup");
  const auto place = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
  return form({exchangeAmong(*mailbox_, rank(), ranks), place, static_cast<int>(ranks.size()),
               membership_->context(), nullptr},
              currentOptions());
}

std::optional<Communicator> Group::split(int colour, int key) {
  if (colour < 0 && colour != kNoColour) {
    throw ArgumentError(fmt::format(
        "split on rank {}: the colour is {}, but must be kNoColour or at least 0", rank(), colour));
  }
  std::vector<std::array<int, 2>> choices(roster().members.size(), {colour, key});
  Call call = callMaker().allgather(std::span(choices));
  call.signature.form = Form::kSplit;
  calls_->run(call);
  if (colour == kNoColour) return std::nullopt;

  const auto choiceOf = [&](int member) { return choices[static_cast<std::size_t>(member)]; };
  std::vector<int> ranks = allRanks();
  std::erase_if(ranks, [&](int member) { return choiceOf(member)[0] != colour; });
  std::ranges::stable_sort(ranks, {}, choiceOf);
  return subgroup(ranks);
}

Communicator Group::duplicate() {
  Communicator twin = subgroup(allRanks());
  of(twin).parentFailure_ = monitor_->onFailure([monitor = of(twin).monitor_](Failure failure) {
    failure.firstDoomed = kNever;  // the two number their calls apart
    monitor->fail(std::move(failure));
  });
  return twin;
}

SharedMemory Group::shareOnHost(std::size_t bytes) {
  const std::vector<int> ranks = allRanks();
  const Communicator::Exchange exchange = exchangeAmong(*mailbox_, rank(), ranks);
  const std::uint64_t key = mix(mix(roster().id, 0), ++blocksShared_);
  std::optional<SharedBlock> block;
  SharedMemory memory;
  allOrNone(exchange, rank(), [&] {
    block.emplace(membership_->context()->mesh(), *monitor_, topology_, key, bytes);
    return std::string();
  });
  allOrNone(exchange, rank(), [&] {
    memory = block->map([this] { monitor_->check("set-up"); });
    return std::string();
  });
  return memory;
}

}  // namespace wigwag::detail
