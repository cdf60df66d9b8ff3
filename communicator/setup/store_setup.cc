// Every rank must learn how to reach every other, which is N² bytes in all. In a large group the
// store carries only what neighbours need in order to connect, and the rest goes over these
// connections.
//
// The last round is at the store again, and a rank comes to it however it has fared since. So it is
// still rank 0 that names a rank which has stopped answering, and all ranks report the same cause.

#include "communicator/setup/store_setup.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <functional>
#include <map>
#include <utility>

#include "communicator/setup/failure_detector.h"
#include "communicator/setup/neighbour_exchange.h"
#include "communicator/setup/peer_info.h"
#include "core/log.h"
#include "core/os/system.h"
#include "rendezvous/bootstrap/store_allgather.h"

namespace wigwag::detail::setup {
namespace {

class StoreSetup {
 public:
  StoreSetup(const StoreInitArgs& args, const Options& options)
      : args_(args),
        options_(options),
        context_(args.context),
        detector_(args.store, args.rank, args.size, args.expectsOneHost),
        allgather_(bootstrap::StoreAllgather::make(
            {args.store, args.rank, args.size, args.waiting, &detector_, control::neighboursOf})) {
    if (args.isStoreFresh) detector_.trustAllRecords();
  }
  StoreSetup(const StoreSetup&) = delete;
  StoreSetup& operator=(const StoreSetup&) = delete;
  ~StoreSetup() {
    if (neighbours_) context_->router().remove(neighbours_->roster().id);
  }

  GroupResources run() {
    if (args_.size <= args_.largestSmallGroup) return agreeThrough(atStore());
    // Such a group may open no port before it has checked the secrets, which takes all its ranks.
    if (const bool expectsOneHost = agreeOnTerms(); expectsOneHost) return agreeThrough(atStore());
    connectNeighbours();

    bool isLastRound = false;
    try {
      return agreeThrough(std::bind_front(&StoreSetup::exchangeWithNeighbours, this),
                          [&](const std::string& part) {
                            isLastRound = true;
                            return atStore()(part);
                          });
    } catch (const Error& error) {
      if (isLastRound) throw;
      neighbours_->cancel(error);
      allOrNone(atStore(), args_.rank, []() -> std::string { throw; });
      throw;
    } catch (...) {
      if (isLastRound) throw;
      allgather_->reportInterrupt();
      neighbours_->cancel(
          SetupError(fmt::format("rank {} was interrupted", args_.rank), {args_.rank}));
      throw;
    }
  }

 private:
  Communicator::Exchange atStore() {
    return [this](const std::string& part) { return allgather_->exchange(part).parts(); };
  }

  GroupResources agreeThrough(Communicator::Exchange exchange, Communicator::Exchange last = {}) {
    return agreeOnGroup({.exchange = std::move(exchange),
                         .rank = args_.rank,
                         .size = args_.size,
                         .context = context_,
                         .whileWaiting = args_.waiting.interruptCheck,
                         .detector = &detector_,
                         .job = args_.job,
                         .expectsOneHost = args_.expectsOneHost,
                         .lastExchange = std::move(last),
                         .label = args_.label},
                        options_);
  }

  // A round of `allOrNone`, in which neighbours also get each other's endpoints.
  std::vector<std::string> shareEndpointsAfter(const std::function<std::string()>& step) {
    bootstrap::Gathered gathered;
    const auto exchange = [&](const std::string& part) {
      gathered = allgather_->exchange(part, context_ ? context_->mesh().self().serialise() : "");
      return gathered.parts();
    };
    std::vector<std::string> results = allOrNone(exchange, args_.rank, step);
    endpoints_ = std::move(gathered.fromNeighbours);
    return results;
  }

  // Returns whether any rank expects the group to be on one host.
  bool agreeOnTerms() {
    os::raiseDescriptorLimit();
    const std::vector<std::string> terms = shareEndpointsAfter([&] {
      if (!context_) context_ = communicator::Context::forThisThread(options_);
      detector_.use(context_);
      return GroupTerms::of(args_.size, options_, args_.job, args_.expectsOneHost).serialise();
    });
    return GroupTerms::check(terms, args_.rank);
  }

  NeighbourExchange::Endpoints parseEndpoints() const {
    NeighbourExchange::Endpoints parsed;
    for (const auto& [rank, bytes] : endpoints_) parsed[rank] = connect::Endpoint::parse(bytes);
    return parsed;
  }

  // A neighbour sends nothing before the end of this round, by when this rank can take it.
  void connectNeighbours() {
    shareEndpointsAfter([&] {
      mesh::Mesh& mesh = context_->mesh();
      const NeighbourExchange::Endpoints endpoints = parseEndpoints();
      // By rank, for the sake of its errors. This rank stands in for those that it does not know.
      std::vector members(static_cast<std::size_t>(args_.size), mesh.self());
      for (const auto& [rank, endpoint] : endpoints) members.at(rank) = endpoint;
      mesh.admit(members);
      context_->router().add([&] {
        return neighbours_ = std::make_shared<NeighbourExchange>(mesh, allgather_->epoch(),
                                                                 args_.rank, args_.size, endpoints);
      });
      return std::string();
    });
    for (const auto& [rank, endpoint] : parseEndpoints())
      context_->mesh().peer(endpoint).connectControl();
  }

  std::vector<std::string> exchangeWithNeighbours(const std::string& part) {
    return neighbours_->run(part, args_.waiting, [&](int rank, const mesh::Peer& peer) {
      detector_.noteEnd(rank, peer.endpoint(), peer.loss().value().kind == mesh::Loss::Kind::kDied);
    });
  }

  const StoreInitArgs& args_;
  const Options& options_;
  std::shared_ptr<communicator::Context> context_;
  BootstrapFailureDetector detector_;
  const std::unique_ptr<bootstrap::StoreAllgather> allgather_;
  std::map<int, std::string> endpoints_;  // of the neighbours, as of the latest round
  std::shared_ptr<NeighbourExchange> neighbours_;
};

}  // namespace

// In a job that runs already, its monitor follows the wait, and rank 0 need not warn of it.
GroupResources agreeAtStore(StoreInitArgs args, const Options& options) {
  std::shared_ptr<const void> pending;
  if (const auto context =
          args.context ? args.context : communicator::Context::findForThisThread(options);
      context && context->groupCount() > 0) {
    pending =
        context->pendingGroups().add({args.label, args.rank, args.size, stallWarningOf(options)});
    args.waiting.stallWarning = {};
  }
  return StoreSetup(args, options).run();
}

}  // namespace wigwag::detail::setup
