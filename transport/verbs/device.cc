#include "transport/verbs/device.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <limits>
#include <utility>

#include "core/mutex.h"
#include "transport/verbs/library.h"
#include "transport/verbs/locality.h"

namespace wigwag::detail::verbs {
namespace {

class DeviceList {
 public:
  std::span<ibv_device*> all() const {
    return {list_.get(), list_ ? static_cast<std::size_t>(count_) : 0};
  }

 private:
  int count_ = 0;
  // Null if the kernel has no RDMA support.
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list_{library().ibv_get_device_list(&count_),
                                                             library().ibv_free_device_list};
};

Handle<ibv_context> open(ibv_device* device) {
  return own(library().ibv_open_device(device), library().ibv_close_device,
             "cannot open the device");
}

// Older headers end before active_speed_ex, which tells speeds over NDR. An older library leaves it
// 0.
struct PortAttributes : ibv_port_attr {
  std::uint32_t roomForSpeed = 0;

  std::uint32_t speed() const {
    std::uint32_t extended = 0;
    std::memcpy(&extended,
                reinterpret_cast<const char*>(this) + offsetof(ibv_port_attr, port_cap_flags2) +
                    sizeof port_cap_flags2,
                sizeof extended);
    return extended != 0 ? extended : active_speed;
  }
};

// The exported ibv_query_port fills in only the fields of old, so this goes the way of the header.
PortAttributes queryPort(ibv_context* context, std::uint8_t number) {
  PortAttributes attributes{};
  const verbs_context* const extended = verbs_get_ctx(context);
  errno = extended == nullptr
              ? EOPNOTSUPP
              : extended->query_port(context, number, &attributes, sizeof attributes);
  if (errno != 0) throwVerbsError("cannot query a port");
  return attributes;
}

// Speed and width have one bit set, which stands for a value.
std::uint32_t megabitsOf(const PortAttributes& attributes) {
  constexpr std::array<std::uint32_t, 9> kLaneSpeeds = {2500,  5000,  10000,  10000, 14000,
                                                        25000, 50000, 100000, 200000};
  constexpr std::array<std::uint32_t, 5> kLanes = {1, 4, 8, 12, 2};
  const auto valueOf = [](const auto& values, std::uint32_t bit) {
    return values[std::min<std::size_t>(std::countr_zero(bit), values.size() - 1)];
  };
  return valueOf(kLaneSpeeds, attributes.speed()) * valueOf(kLanes, attributes.active_width);
}

// A device lists the addresses of all network namespaces, and each of those numbers its interfaces
// by itself. So the number alone does not show whose address it is.
bool isInThisNamespace(const ibv_gid_entry& entry, const ifaddrs* interfaces) {
  const std::span gid(entry.gid.raw);
  for (const ifaddrs* at = interfaces; at != nullptr; at = at->ifa_next) {
    const int family = at->ifa_addr == nullptr ? AF_UNSPEC : at->ifa_addr->sa_family;
    const bool isSame =
        (family == AF_INET &&
         std::memcmp(&reinterpret_cast<const sockaddr_in*>(at->ifa_addr)->sin_addr,
                     gid.last(4).data(), 4) == 0) ||
        (family == AF_INET6 &&
         std::memcmp(&reinterpret_cast<const sockaddr_in6*>(at->ifa_addr)->sin6_addr, gid.data(),
                     gid.size()) == 0);
    if (isSame && if_nametoindex(at->ifa_name) == entry.ndev_ifindex) return true;
  }
  return false;
}

Gid gidOf(const ibv_gid_entry& entry, const ifaddrs* interfaces) {
  Gid gid;
  gid.isInThisNamespace = isInThisNamespace(entry, interfaces);
  std::ranges::copy(entry.gid.raw, gid.bytes.begin());
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) gid.kind = Gid::Kind::kRoceV1;
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) gid.kind = Gid::Kind::kRoceV2;
  gid.index = static_cast<std::uint8_t>(entry.gid_index);
  return gid;
}

std::vector<Port> portsOf(const Handle<ibv_context>& context) {
  ibv_device_attr features{};
  if ((errno = library().ibv_query_device(context.get(), &features)) != 0) {
    throwVerbsError("cannot query the device");
  }

  std::vector<Port> ports(features.phys_port_cnt);
  std::size_t tableSize = 0;
  for (std::uint8_t number = 0; Port & port : ports) {
    port.device = context->device->name;
    port.number = ++number;
    const PortAttributes attributes = queryPort(context.get(), port.number);
    if (attributes.state != IBV_PORT_ACTIVE) port.problem = "it is not active";
    port.lid = attributes.lid;
    port.needsGlobalRoute = (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0;
    port.mtu = 128U << attributes.active_mtu;
    port.largestMessage = attributes.max_msg_sz;
    port.megabits = megabitsOf(attributes);
    tableSize += static_cast<std::size_t>(attributes.gid_tbl_len);
  }

  std::vector<ibv_gid_entry> table(tableSize);
  const ssize_t entries = library()._ibv_query_gid_table(context.get(), table.data(), table.size(),
                                                         0, sizeof(ibv_gid_entry));
  errno = static_cast<int>(-entries);
  if (entries < 0) throwVerbsError("cannot read its addresses");
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) interfaces = nullptr;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(interfaces, freeifaddrs);
  for (const ibv_gid_entry& entry : std::span(table).first(static_cast<std::size_t>(entries))) {
    // A queue pair has one byte for the index.
    if (entry.gid_index > std::numeric_limits<std::uint8_t>::max()) continue;
    ports.at(entry.port_num - 1).gids.push_back(gidOf(entry, interfaces));
  }
  return ports;
}

class IbvRegion final : public MemoryRegion {
 public:
  IbvRegion(std::shared_ptr<ibv_pd> domain, Handle<ibv_mr> region)
      : domain_(std::move(domain)), region_(std::move(region)) {}

  std::uint32_t localKey() const noexcept override { return region_->lkey; }
  std::uint32_t remoteKey() const noexcept override { return region_->rkey; }

 private:
  std::shared_ptr<ibv_pd> domain_;
  Handle<ibv_mr> region_;
};

class IbvDevice final : public RdmaDevice, public std::enable_shared_from_this<IbvDevice> {
 public:
  IbvDevice(ibv_device* device, Port port, QueueSettings settings)
      : port_(std::move(port)),
        settings_(settings),
        context_(open(device)),
        domain_(own(library().ibv_alloc_pd(context_.get()), library().ibv_dealloc_pd,
                    "cannot make a protection domain")) {
    if (fcntl(context_->async_fd, F_SETFL, O_NONBLOCK) != 0)
      throwVerbsError("cannot set up the device's events");
  }

  const Port& port() const noexcept override { return port_; }

  // It does not count on an event for a port that has come back.
  Port currentPort() override {
    const MutexLock lock(mutex_);
    isStale_ = isStale_ || current_.gids.empty();
    update();
    return current_;
  }

  void readEvents() noexcept override {
    const MutexLock lock(mutex_);
    update();
  }

  const char* faultOf(const PortPair& ports) const noexcept override {
    const MutexLock lock(mutex_);
    if (hasFailed_) return kDeviceFailed;
    if (current_.gids.empty()) return "the port is down";
    const bool hasAddress = std::ranges::count(current_.gids, ports.source) > 0;
    return hasAddress && current_.lid == ports.sourceLid ? nullptr
                                                         : "the port's address has changed";
  }

  bool hasFailed() const noexcept override { return hasFailed_; }
  bool takeRecovery() noexcept override { return hasRecovered_.exchange(false); }

  // libibverbs drops the relaxed ordering where the kernel does not know it.
  std::unique_ptr<MemoryRegion> pin(transport::Bytes bytes, Access access) override {
    unsigned flags = access == Access::kRead ? 0 : IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    if (access != Access::kOrderedWrite) flags |= IBV_ACCESS_RELAXED_ORDERING;
    Handle<ibv_mr> region(library().ibv_reg_mr_iova2(
                              domain_.get(), const_cast<std::byte*>(bytes.data()), bytes.size(),
                              reinterpret_cast<std::uintptr_t>(bytes.data()), flags),
                          library().ibv_dereg_mr);
    return region ? std::make_unique<IbvRegion>(sharedDomain(), std::move(region)) : nullptr;
  }

  // A child must not lose what shares a page with the buffer, such as the rest of the heap.
  transport::Bytes pinnablePart(transport::Bytes bytes) const noexcept override {
    if (forkProtection_ == ForkProtection::kByKernel) return bytes;
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
    if (forkProtection_ == ForkProtection::kNone || head > bytes.size()) return {};
    return bytes.subspan(head, (bytes.size() - head) / page * page);
  }

  std::shared_ptr<CompletionQueue> makeCompletionQueue(std::size_t entries) override {
    if (hasFailed_) throw Error(kDeviceFailed);
    return verbs::makeCompletionQueue(sharedDomain(), port_.number, settings_, entries);
  }

 private:
  static constexpr const char* kDeviceFailed = "the device has failed";

  std::shared_ptr<ibv_pd> sharedDomain() { return {shared_from_this(), domain_.get()}; }

  // An event says only that the port is to be queried again, so a flap that is over breaks nothing.
  void update() noexcept WIGWAG_REQUIRES(mutex_) {
    for (ibv_async_event event{}; library().ibv_get_async_event(context_.get(), &event) == 0;) {
      const ibv_event_type type = event.event_type;
      if (type == IBV_EVENT_DEVICE_FATAL) hasFailed_ = true;
      isStale_ = isStale_ || type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE ||
                 type == IBV_EVENT_LID_CHANGE || type == IBV_EVENT_GID_CHANGE;
      noteQueueEvent(event);
      library().ibv_ack_async_event(&event);
    }
    if (hasFailed_) return current_.gids.clear();
    try {
      if (isStale_) queryAgain();
      isStale_ = false;
    } catch (const std::exception&) {  // it is tried again with the next call
    }
  }

  void queryAgain() WIGWAG_REQUIRES(mutex_) {
    Port found = selectPorts({portsOf(context_).at(port_.number - 1)}, {}).front();
    if (!found.problem.empty()) return current_.gids.clear();
    if (found.gids != current_.gids || found.lid != current_.lid) hasRecovered_ = true;
    found.isFar = port_.isFar;
    current_ = std::move(found);
  }

  const Port port_;
  const QueueSettings settings_;
  ForkProtection forkProtection_ = forkProtection();
  Handle<ibv_context> context_;
  Handle<ibv_pd> domain_;

  mutable Mutex mutex_;  // taken after any other
  Port current_ WIGWAG_GUARDED_BY(mutex_) = port_;
  bool isStale_ WIGWAG_GUARDED_BY(mutex_) = true;  // no event tells of a change before the opening
  std::atomic<bool> hasFailed_{false};
  std::atomic<bool> hasRecovered_{false};
};

}  // namespace

std::vector<Port> listPorts() {
  std::vector<Port> ports;
  for (const DeviceList list; ibv_device * device : list.all()) {
    try {
      if (device->transport_type != IBV_TRANSPORT_IB)
        throw Error("it is neither InfiniBand nor RoCE");
      std::ranges::move(portsOf(open(device)), std::back_inserter(ports));
    } catch (const Error& error) {
      ports.emplace_back().device = device->name;
      ports.back().problem = error.what();
    }
  }
  if (std::ranges::count(ports, "", &Port::problem) > 1) markFarPorts(ports);
  return ports;
}

std::shared_ptr<RdmaDevice> openDevice(const Port& port, QueueSettings settings) {
  for (const DeviceList list; ibv_device * device : list.all()) {
    if (port.device == device->name) return std::make_shared<IbvDevice>(device, port, settings);
  }
  throw SetupError(fmt::format("the RDMA device {} has gone", port.device));
}

}  // namespace wigwag::detail::verbs
