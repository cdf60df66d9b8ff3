// Runs the protocol of grow_protocol.h on real groups.

#include <fmt/core.h>
#include <wigwag/error.h>

#include <limits>
#include <optional>
#include <utility>

#include "communicator/group.h"
#include "communicator/grow_protocol.h"
#include "communicator/progress/call_queue.h"
#include "core/options_check.h"

namespace wigwag::detail::communicator {

Communicator Group::grow(std::shared_ptr<Store> store, int count) {
  if (!store) throw ArgumentError("grow needs a store, but got a null pointer");
  if (count < 1 || count > std::numeric_limits<int>::max() - size()) {
    throw ArgumentError(fmt::format("grow on {}: the count is {}, but must be from 1 to {}",
                                    roster().describeSelf(), count,
                                    std::numeric_limits<int>::max() - size()));
  }
  const Options options = currentOptions();
  std::optional<Communicator> grown;

  // The signature has the count, so that the members compare it.
  const auto runCollective = [&](const CollectiveOp& op) {
    call::Call call = callBuilder().build(op);
    call.signature.form = call::Form::kGrow;
    call.signature.shape = static_cast<std::uint64_t>(count);
    calls_->run(call);
  };
  const auto goOver = [&] {
    drain();
    if (health_->areErrorsReported()) of(grown.value()).health_->markErrorsReported();
    health_->leave(/*hasMovedOn=*/true);
    health_->abort("it called grow, and the result has replaced this communicator");
  };
  const auto formGrown = [&](setup::StoreInitArgs args) {
    context().router().noteMovingOn();
    args.context = membership_->context();
    args.label = roster().label.ofGrown();
    grown = formAt(args, options);
  };
  const auto leaveGrown = [&](bool hasMovedOn) {
    of(grown.value()).health_->markErrorsReported();
    of(grown.value()).health_->leave(hasMovedOn);
  };
  runGrow({.voter = {rank(), size(), roster().describeSelf(),
                     [&](int other) { return roster().identify({other}); }, runCollective},
           .nonce = [&] { return mix(roster().id, health_->history().finished()); },
           .abort = [&] { health_->abort("it was interrupted in grow"); },
           .leave = goOver},
          {.form = formGrown,
           .barrier = [&] { grown.value().runForSetUp({.collective = Collective::kBarrier}); },
           .leave = leaveGrown},
          std::move(store), count, options);
  return std::move(grown.value());
}

// The context is new because a peer that was once lost stays lost, and this process may have been
// fenced out of the very job that it now joins.
Communicator Group::join(std::shared_ptr<Store> store, const Options& options) {
  if (!store) throw ArgumentError("join needs a store, but got a null pointer");
  checkOptions(options);
  std::optional<Communicator> grown;
  const auto formGrown = [&](setup::StoreInitArgs args) {
    args.context = Context::renewForThisThread(options);
    grown = formAt(args, options);
  };
  runJoin({.form = formGrown,
           .barrier = [&] { grown.value().runForSetUp({.collective = Collective::kBarrier}); },
           .leave = [&](bool /*hasMovedOn*/) { grown.reset(); }},
          std::move(store), options);
  return std::move(grown.value());
}

}  // namespace wigwag::detail::communicator
