// A grow is the set-up of a new group through a store, by the members and the admitted newcomers.
//
// The members then agree in the old group on whether all of them have formed it, and only then tell
// the newcomers. So a newcomer can fail nothing but the grow, and never has a group of its own. If
// a member dies just then, some of the others may go on in the old group and some in the new. Each
// counts as a rival in the group that it has left, so at most one of the two can shrink.

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "communicator/admission.h"
#include "communicator/group.h"
#include "communicator/progress/call_queue.h"
#include "communicator/setup/store_setup.h"
#include "core/options_check.h"
#include "core/wait.h"

namespace wigwag::detail::communicator {
namespace {

// The group gets `options`. Its set-up is interrupted as `waiting` says. All ranks are known to
// have come, so one that does not answer is not waited for longer than any other.
Communicator formWith(const Admission& admission, Admission::Place place,
                      std::shared_ptr<Context> context, const Options& options, Options waiting) {
  waiting.timeout =
      std::min(options.timeout, std::max(options.linkTimeout, timing::kSubgroupLeaderGrace));
  return Group::formAt({.store = admission.storeFor(place),
                        .rank = place.rank,
                        .size = place.size,
                        .waiting = std::move(waiting),
                        .context = std::move(context),
                        .isStoreFresh = true},
                       options);
}

// Returns once every rank of the new group has come here. Throws if that group fails first.
void awaitCommit(fault::GroupHealth& health, const Options& options, std::string_view what) {
  Waiter waiter(deadlineAfter(options.timeout), options.interruptCheck);
  health.allgather({}, what, [&] {
    if (waiter.expired()) health.abort("the group did not finish growing within WIGWAG_TIMEOUT");
    waiter.checkInterrupt();
  });
}

}  // namespace

Communicator Group::grow(std::shared_ptr<Store> store, int count) {
  if (!store) throw ArgumentError("grow needs a store, but got a null pointer");
  if (count < 1 || count > std::numeric_limits<int>::max() - size()) {
    throw ArgumentError(fmt::format("grow on rank {}: the count is {}, but must be from 1 to {}",
                                    rank(), count, std::numeric_limits<int>::max() - size()));
  }
  // A collective whose signature has the count. It returns the lowest rank that has `failed`.
  const auto firstFailed = [&](bool hasFailed) {
    std::array lowest{hasFailed ? rank() : size()};
    call::Call call = callBuilder().build({.collective = Collective::kAllreduce,
                                           .input = std::span(lowest),
                                           .output = std::span(lowest),
                                           .reduction = ReduceOp::kMin});
    call.signature.form = call::Form::kGrow;
    call.signature.shape = static_cast<std::uint64_t>(count);
    calls_->run(call);
    return lowest[0] < size() ? std::optional(lowest[0]) : std::nullopt;
  };
  std::exception_ptr error;
  const auto allOrNone = [&](const std::function<void()>& step) {
    try {
      step();
    } catch (const Error&) {
      error = std::current_exception();
    } catch (...) {
      health_->abort("it was interrupted in grow");
      throw;
    }
    const std::optional<int> failed = firstFailed(error != nullptr);
    if (error) std::rethrow_exception(error);
    if (failed) {
      throw SetupError(
          fmt::format("grow on rank {}: it failed on {}", rank(), roster().identify({*failed})),
          {*failed});
    }
  };

  const Options options = currentOptions();
  Options waiting = options;
  waiting.interruptCheck = [&] {
    health_->failIfAnyDied();
    health_->check("grow");
    if (options.interruptCheck) options.interruptCheck();
  };
  std::optional<Admission> admission;
  allOrNone([&] { admission.emplace(std::move(store), waiting); });

  context().router().noteMovingOn();
  std::optional<Communicator> grown;
  try {
    allOrNone([&] {
      const Admission::Place place{rank(), size() + count,
                                   mix(roster().id, health_->history().finished())};
      admission.value().admit(place, count);
      grown = formWith(admission.value(), place, membership_->context(), options, waiting);
    });
  } catch (...) {
    if (grown) {
      of(*grown).health_->markErrorsReported();
      of(*grown).health_->leave(/*hasMovedOn=*/true);
    }
    throw;
  }

  drain();
  fault::GroupHealth& health = *of(grown.value()).health_;
  if (health_->areErrorsReported()) health.markErrorsReported();
  health_->leave(/*hasMovedOn=*/true);
  health_->abort("it called grow, and the result has replaced this communicator");
  try {
    awaitCommit(health, options, "grow");
  } catch (const Error&) {  // the members are in the new group now, and its next call throws this
  }
  return std::move(grown.value());
}

// The context is new because a peer that was once lost stays lost, and this process may have been
// fenced out of the very job that it now joins.
Communicator Group::join(std::shared_ptr<Store> store, const Options& options) {
  if (!store) throw ArgumentError("join needs a store, but got a null pointer");
  checkOptions(options);
  const Admission admission(std::move(store), options);
  std::shared_ptr<Context> context = Context::renewForThisThread(options);
  Communicator group =
      formWith(admission, admission.awaitPlace(), std::move(context), options, options);
  try {
    awaitCommit(*of(group).health_, options, "join");
  } catch (const Error& error) {
    throw SetupError(error.what(), error.ranks());
  }
  return group;
}

}  // namespace wigwag::detail::communicator
