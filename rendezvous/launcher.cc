#include "rendezvous/launcher.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <string>

#include "core/proof.h"
#include "rendezvous/job.h"
#include "rendezvous/store_client.h"
#include "rendezvous/store_server.h"

namespace wigwag::detail {
namespace {

SocketAddress socketOf(const std::string& job) {
  std::string name = fmt::format("wigwag-store-{}-", geteuid());
  const Proof digest = hmacSha256("", job);
  for (int i = 0; i < 16; ++i) name += fmt::format("{:02x}", digest[i]);
  return SocketAddress::abstractUnix(name);
}

std::shared_ptr<Store> openStore(const Job& job, const Options& options) {
  if (job.size == 1) return std::make_shared<MemoryStore>();

  const bool local = !job.localName.empty();
  const StoreAddress destination =
      local ? StoreAddress(socketOf(job.localName)) : StoreAddress(job.host, job.port);
  if (job.rank != 0) return std::make_shared<StoreClient>(destination, options, 0);

  try {
    return std::make_shared<StoreServer>(
        local ? listenAt(socketOf(job.localName)) : listenAs(job.host, job.port), options);
  } catch (const AddressInUse& inUse) {
    // If another rank 0 is serving there, join it: the meeting then tells all ranks of the
    // duplicate.
    Options brief = options;
    brief.timeout = std::min<std::chrono::milliseconds>(options.timeout, std::chrono::seconds(2));
    try {
      return std::make_shared<StoreClient>(destination, brief, 0);
    } catch (const SetupError&) {
      throw SetupError(fmt::format("set-up on rank 0: {}. {}", inUse.what(),
                                   local ? "Is another rank 0 of this job running?"
                                         : "Choose another MASTER_PORT."),
                       {0});
    }
  }
}

}  // namespace

Launch launchFromEnvironment(const Options& options) {
  const Job job = jobFromEnvironment();
  return {job.rank, job.size, openStore(job, options)};
}

}  // namespace wigwag::detail
