#include "communicator/setup/store_setup.h"

#include <wigwag/error.h>

#include <string>
#include <utility>
#include <vector>

#include "communicator/setup/mesh_neighbours.h"
#include "communicator/setup/peer_info.h"
#include "communicator/setup/store_exchange.h"
#include "core/log.h"

namespace wigwag::detail::setup {

GroupResources agreeAtStore(StoreInitArgs args, const Options& options) {
  // In a job that runs already, its monitor follows the wait, and no rank need warn of it here.
  std::shared_ptr<const void> pending;
  if (const auto context =
          args.context ? args.context : communicator::Context::findForThisThread(options);
      context && context->groupCount() > 0) {
    pending =
        context->pendingGroups().add({args.label, args.rank, args.size, stallWarningOf(options)});
    args.waiting.stallWarning = {};
  }

  MeshNeighbours connections(args.context, options);
  StoreExchange exchange({args.store, args.rank, args.size, args.waiting,
                          GroupTerms::of(args.size, options, {}, false).settings,
                          args.expectsOneHost, args.isStoreFresh},
                         connections);
  const auto whileWaiting = [&] {
    if (args.waiting.interruptCheck) args.waiting.interruptCheck();
    exchange.poll();
  };
  int ended = 0;
  const auto allgather = [&](const std::string& part) {
    std::vector<std::string> parts = exchange.allgather(part);
    ++ended;
    return parts;
  };
  try {
    return agreeOnGroup({.exchange = allgather,
                         .rank = args.rank,
                         .size = args.size,
                         .context = args.context,
                         .whileWaiting = whileWaiting,
                         .job = args.job,
                         .expectsOneHost = args.expectsOneHost,
                         .label = args.label},
                        options);
  } catch (const Error&) {  // the other ranks have it too
    try {
      if (ended == 1) exchange.allgather({});  // it needs two
    } catch (const Error&) {                   // the first error is the cause
    }
    throw;
  } catch (...) {
    exchange.reportInterrupt();
    throw;
  }
}

}  // namespace wigwag::detail::setup
