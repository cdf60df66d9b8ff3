#pragma once

// A provider that lives only in the tests. It wraps a real one, and injects faults into its links.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>

#include "core/os/file_descriptor.h"
#include "test/support/ranks.h"
#include "transport/provider.h"

namespace wigwag::test {

// What goes wrong on the links of one rank. Positions count the bytes that a link has sent, headers
// included. Any thread may change it at any time. It must outlive the rank.
class LinkFaults {
 public:
  static constexpr std::uint64_t kNever = std::numeric_limits<std::uint64_t>::max();

  LinkFaults();

  // Each link ends, in both directions, once it has sent this many bytes.
  std::atomic<std::uint64_t> resetAt{kNever};
  // From this byte on, what a link takes never arrives, and only its check of paths tells.
  std::atomic<std::uint64_t> dropAt{kNever};
  // The lowest bit of this byte is flipped. Not over RDMA, where it would be past the device's
  // check.
  std::atomic<std::uint64_t> flipAt{kNever};
  // How many more times one of those three happens.
  std::atomic<int> times{1};
  // No link is ever replaced.
  std::atomic<bool> connectsOnce{false};
  // If it is set before the rank starts, it is called for each new link, and may change them.
  std::function<void()> onNewLink;

  // The link moves nothing, in either direction, from then until `resume`.
  std::atomic<std::uint64_t> stallAt{kNever};
  // Each read and each write moves a random number of bytes, from 1 up to this.
  std::atomic<std::uint64_t> mostBytesPerCall{kNever};
  // If this is false before the rank starts, the mesh puts no ResumableLink over its links.
  bool areResumed = true;
  // Set before a group forms, it replaces the real provider's estimate.
  std::optional<detail::LinkCost> cost;

  // Only once: a link cannot be stalled again.
  void resume();
  int resumedDescriptor() const { return resumed_.get(); }

  // What the links have seen.
  std::atomic<bool> hasLinked{false};
  std::atomic<bool> hasStalled{false};
  std::atomic<int> registrations{0};      // that are alive
  std::atomic<int> callRegistrations{0};  // so far

 private:
  detail::os::FileDescriptor resumed_;
};

// Wraps each of them.
detail::transport::Providers faultyProviders(detail::transport::Providers providers,
                                             LinkFaults& faults);

// Runs `body` on a rank for each of `faults`, as threads.
void runFaultyRanks(std::span<LinkFaults> faults, const std::function<Options(int rank)>& optionsOf,
                    const std::function<void(Communicator&)>& body);

}  // namespace wigwag::test
