#include "transport/connect/endpoint.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <sstream>

#include "core/crypto/hmac.h"
#include "core/hash.h"
#include "core/os/file_descriptor.h"
#include "core/os/system.h"
#include "core/wire.h"
#include "transport/connect/addresses.h"

namespace wigwag::detail::connect {
namespace {

constexpr std::size_t kMaxTextBytes = 255;

std::uint64_t mixText(std::uint64_t state, std::string_view text) {
  for (const char byte : text) state = mix(state, static_cast<unsigned char>(byte));
  return state;
}

// Empty if there is no such file. Running out of descriptors must not pass for that.
std::string readProcFile(const char* path) {
  const auto file = os::FileDescriptor::tryOpen([&] { return open(path, O_RDONLY | O_CLOEXEC); });
  if (!file && (errno == EMFILE || errno == ENFILE)) os::throwSystemError("cannot read /proc");
  std::array<char, 1024> text{};
  const ssize_t size = file ? read(file.get(), text.data(), text.size()) : 0;
  return {text.data(), size > 0 ? static_cast<std::size_t>(size) : 0};
}

std::uint64_t thisProcessKey() {
  static std::atomic<std::uint64_t> key{0};
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { key = 0; });
  std::uint64_t unset = 0;
  key.compare_exchange_strong(unset, os::randomId());
  return key;
}

// Names are no guide: containers share them, and one host may have several. Without /proc, a rank
// assumes that it shares a network with its own process only, which is slower and always works.
// Machines restored from one snapshot have the same boot id, and differ only in their addresses.
std::uint64_t thisNetworkKey() {
  const std::string boot = readProcFile("/proc/sys/kernel/random/boot_id");
  struct stat network{};
  if (boot.empty() || (stat("/proc/thread-self/ns/net", &network) != 0 &&
                       stat("/proc/self/ns/net", &network) != 0)) {
    return thisProcessKey();
  }
  return mixText(mix(mixText(0, boot), network.st_ino), mainAddress());
}

// The user as seen from outside this user namespace, since different users may both be root in
// theirs.
std::uint64_t outerUser() {
  const std::uint64_t user = geteuid();
  std::istringstream ranges(readProcFile("/proc/self/uid_map"));
  for (std::uint64_t inner = 0, outer = 0, count = 0; ranges >> inner >> outer >> count;) {
    if (user >= inner && user - inner < count) return outer + (user - inner);
  }
  return user;
}

[[noreturn]] void throwMalformed() { throw Error("another rank's address is malformed"); }

std::string getText(WireReader& reader) {
  std::string text = reader.getString();
  if (text.size() > kMaxTextBytes) throwMalformed();
  return text;
}

}  // namespace

Endpoint Endpoint::ofThisRank(const Options& options) {
  Endpoint self;
  self.id = os::randomId();
  self.hostName = os::hostName();
  self.pid = getpid();
  self.networkKey = thisNetworkKey();
  self.hostKey = mixText(mix(self.networkKey, outerUser()), options.hostId);
  self.processKey = thisProcessKey();
  self.password = options.secret;
  const crypto::Challenge secret = crypto::makeChallenge();
  self.secret.assign(secret.begin(), secret.end());
  return self;
}

os::SocketAddress Endpoint::unixAddress() const {
  return os::SocketAddress::abstractUnix(fmt::format("wigwag-mesh-{:016x}", id));
}

os::SocketAddress Endpoint::statusAddress() const {
  return os::SocketAddress::abstractUnix(fmt::format("wigwag-status-{}-{:016x}", pid, id));
}

std::vector<Endpoint> Endpoint::ofThisHost() {
  std::ifstream table("/proc/thread-self/net/unix");
  if (!table) throw Error("cannot list this host's sockets, since /proc/net/unix cannot be read");
  std::vector<Endpoint> found;
  for (std::string word; table >> word;) {
    Endpoint endpoint;
    if (std::sscanf(word.c_str(), "@wigwag-status-%9d-%16" SCNx64, &endpoint.pid, &endpoint.id) ==
        2)  // NOLINT(cert-err34-c)
      found.push_back(endpoint);
  }
  const auto name = [](const Endpoint& one) { return std::pair(one.pid, one.id); };
  std::ranges::sort(found, {}, name);
  found.erase(std::ranges::unique(found, {}, name).begin(), found.end());
  return found;
}

std::string Endpoint::serialise() const {
  WireWriter writer;
  writer.put(id).putString(hostName).put(pid).put(hostKey).put(processKey).put(networkKey);
  writer.putString(secret).put(static_cast<std::uint8_t>(addresses.size()));
  for (const os::SocketAddress& address : addresses)
    writer.putString(address.host()).put(address.port());
  return writer.bytes();
}

Endpoint Endpoint::parse(std::string_view bytes) {
  WireReader reader(bytes);
  Endpoint endpoint;
  endpoint.id = reader.get<std::uint64_t>();
  endpoint.hostName = getText(reader);
  endpoint.pid = reader.get<int>();
  endpoint.hostKey = reader.get<std::uint64_t>();
  endpoint.processKey = reader.get<std::uint64_t>();
  endpoint.networkKey = reader.get<std::uint64_t>();
  endpoint.secret = getText(reader);
  const std::size_t count = reader.get<std::uint8_t>();
  if (count > kMaxAddresses) throwMalformed();
  for (std::size_t index = 0; index < count; ++index) {
    const std::string host = getText(reader);
    const auto address = os::SocketAddress::parse(host, reader.get<std::uint16_t>());
    if (!address) throwMalformed();
    endpoint.addresses.push_back(*address);
  }
  if (!reader.atEnd()) throwMalformed();
  return endpoint;
}

}  // namespace wigwag::detail::connect
