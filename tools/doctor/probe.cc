#include "tools/doctor/probe.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "communicator/context.h"
#include "communicator/group.h"
#include "core/clock.h"

namespace wigwag::doctor {
namespace {

using detail::Clock;
using Words = std::vector<std::uint64_t>;

constexpr std::size_t kLargeBytes = std::size_t{4} << 20;
constexpr std::size_t kLeastTrips = 3;
constexpr const char* kRow = "{:<10} {:>10} {:>12}   {}";

// Sends back what arrives, until an empty message does.
void echo(Communicator& world, int peer) {
  Words words(kLargeBytes / sizeof(std::uint64_t));
  while (const std::size_t count = world.receive(std::span(words), peer).count) {
    world.send(std::span(words).first(count), peer);
  }
}

// Half of the median round trip, which leaves out the one that makes the connection.
double secondsOneWay(Communicator& world, int peer, std::size_t bytes) {
  Words sent(bytes / sizeof(std::uint64_t));
  Words returned(sent.size());
  std::vector<double> trips;
  for (const auto end = Clock::now() + detail::timing::kDoctorSampleTime;
       trips.size() < kLeastTrips || Clock::now() < end;) {
    std::iota(sent.begin(), sent.end(), trips.size() + 1);
    const auto start = Clock::now();
    world.send(std::span(sent), peer);
    world.receive(std::span(returned), peer);
    trips.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    if (returned != sent) {
      throw Error(fmt::format("bytes changed on their way from rank {} to rank {} and back",
                              world.rank(), peer));
    }
  }
  std::ranges::sort(trips);
  return trips[trips.size() / 2] / 2;
}

std::string whyThisTransport(const detail::communicator::Group& group, int peer) {
  const detail::connect::Endpoint& self = group.roster().member(group.rank());
  const detail::connect::Endpoint& other = group.roster().member(peer);
  std::string why = group.options().transport != Transport::kAuto ? "forced"
                    : self.hostKey == other.hostKey               ? "same host"
                    : self.networkKey == other.networkKey         ? "another user or WIGWAG_HOST_ID"
                                                          : "another host or network namespace";
  for (const auto& provider : group.context().mesh().providers()) {
    if (const std::string detail = provider->describeLink(other); !detail.empty())
      why += "; " + detail;
  }
  return why;
}

}  // namespace

std::string linkHeading() { return fmt::format(kRow, "Transport", "Latency", "Bandwidth", "Why"); }

std::string probeLink(Communicator& world, int peer) {
  if (peer < world.rank()) {
    echo(world, peer);
    return {};
  }
  const double latency = secondsOneWay(world, peer, sizeof(std::uint64_t));
  const double bandwidth = kLargeBytes / secondsOneWay(world, peer, kLargeBytes);
  world.send(std::span<const std::uint64_t>(), peer);

  const detail::communicator::Group& group = detail::communicator::Group::of(world);
  return fmt::format(kRow, group.transportTo(peer), fmt::format("{:.1f} us", latency * 1e6),
                     fmt::format("{:.3g} GB/s", bandwidth / 1e9), whyThisTransport(group, peer));
}

}  // namespace wigwag::doctor
