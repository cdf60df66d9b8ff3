// The only file outside their own folders that names the providers.

#include "transport/provider.h"
#include "transport/shm/shm_provider.h"
#include "transport/tcp/tcp_provider.h"
#include "transport/verbs/verbs_provider.h"

namespace wigwag::detail::transport {

Providers builtInProviders(const Options& options) {
  Providers providers;
  // Unless it is forced, verbs leaves the peers of its own host to shared memory.
  providers.push_back(std::make_unique<verbs::VerbsProvider>(options));
  providers.push_back(shm::makeProvider(options));
  providers.push_back(tcp::makeProvider());
  return providers;
}

}  // namespace wigwag::detail::transport
