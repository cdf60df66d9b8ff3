#include "transport/verbs/device.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <limits>
#include <utility>

#include "transport/verbs/library.h"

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
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list_{library().getDeviceList(&count_),
                                                             library().freeDeviceList};
};

Handle<ibv_context> open(ibv_device* device) {
  return own(library().openDevice(device), library().closeDevice, "cannot open the device");
}

// Both fields have one bit set, which stands for a value.
std::uint32_t megabitsOf(const ibv_port_attr& attributes) {
  constexpr std::array<std::uint32_t, 8> kLaneSpeeds = {2500,  5000,  10000, 10000,
                                                        14000, 25000, 50000, 100000};
  constexpr std::array<std::uint32_t, 5> kLanes = {1, 4, 8, 12, 2};
  const auto valueOf = [](const auto& values, std::uint8_t bit) {
    return values[std::min<std::size_t>(std::countr_zero(bit), values.size() - 1)];
  };
  return valueOf(kLaneSpeeds, attributes.active_speed) * valueOf(kLanes, attributes.active_width);
}

Gid gidOf(const ibv_gid_entry& entry) {
  Gid gid;
  std::ranges::copy(entry.gid.raw, gid.bytes.begin());
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) gid.kind = Gid::Kind::kRoceV1;
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) gid.kind = Gid::Kind::kRoceV2;
  gid.index = static_cast<std::uint8_t>(entry.gid_index);
  return gid;
}

std::vector<Port> portsOf(ibv_device* device) {
  if (device->transport_type != IBV_TRANSPORT_IB) throw Error("it is neither InfiniBand nor RoCE");
  const Handle<ibv_context> context = open(device);
  ibv_device_attr features{};
  if ((errno = library().queryDevice(context.get(), &features)) != 0) {
    throwVerbsError("cannot query the device");
  }

  std::vector<Port> ports(features.phys_port_cnt);
  std::size_t tableSize = 0;
  for (std::uint8_t number = 0; Port & port : ports) {
    port.device = device->name;
    port.number = ++number;
    ibv_port_attr attributes{};
    errno = library().queryPort(context.get(), port.number,
                                reinterpret_cast<_compat_ibv_port_attr*>(&attributes));
    if (errno != 0) throwVerbsError("cannot query a port");
    if (attributes.state != IBV_PORT_ACTIVE) port.problem = "it is not active";
    port.lid = attributes.lid;
    port.needsGlobalRoute = (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0;
    port.mtu = 128U << attributes.active_mtu;
    port.largestMessage = attributes.max_msg_sz;
    port.megabits = megabitsOf(attributes);
    tableSize += static_cast<std::size_t>(attributes.gid_tbl_len);
  }

  std::vector<ibv_gid_entry> table(tableSize);
  const ssize_t entries =
      library().queryGidTable(context.get(), table.data(), table.size(), 0, sizeof(ibv_gid_entry));
  errno = static_cast<int>(-entries);
  if (entries < 0) throwVerbsError("cannot read its addresses");
  for (const ibv_gid_entry& entry : std::span(table).first(static_cast<std::size_t>(entries))) {
    // A queue pair has one byte for the index.
    if (entry.gid_index > std::numeric_limits<std::uint8_t>::max()) continue;
    ports.at(entry.port_num - 1).gids.push_back(gidOf(entry));
  }
  return ports;
}

class IbvRegion final : public Region {
 public:
  IbvRegion(std::shared_ptr<ibv_pd> domain, Handle<ibv_mr> region)
      : domain_(std::move(domain)), region_(std::move(region)) {}

  std::uint32_t localKey() const noexcept override { return region_->lkey; }
  std::uint32_t remoteKey() const noexcept override { return region_->rkey; }

 private:
  std::shared_ptr<ibv_pd> domain_;
  Handle<ibv_mr> region_;
};

class IbvDevice final : public Device, public std::enable_shared_from_this<IbvDevice> {
 public:
  IbvDevice(ibv_device* device, Port port)
      : port_(std::move(port)),
        context_(open(device)),
        domain_(own(library().allocPd(context_.get()), library().deallocPd,
                    "cannot make a protection domain")) {}

  const Port& port() const noexcept override { return port_; }

  std::unique_ptr<Region> pin(Bytes bytes, bool isWritable) override {
    const int access = isWritable ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : 0;
    Handle<ibv_mr> region(
        library().regMr(domain_.get(), const_cast<std::byte*>(bytes.data()), bytes.size(), access),
        library().deregMr);
    return region ? std::make_unique<IbvRegion>(sharedDomain(), std::move(region)) : nullptr;
  }

  std::unique_ptr<CompletionQueue> makeCompletionQueue(std::size_t entries) override {
    return verbs::makeCompletionQueue(sharedDomain(), port_.number, entries);
  }

 private:
  std::shared_ptr<ibv_pd> sharedDomain() { return {shared_from_this(), domain_.get()}; }

  Port port_;
  Handle<ibv_context> context_;
  Handle<ibv_pd> domain_;
};

}  // namespace

std::vector<Port> listPorts() {
  std::vector<Port> ports;
  for (const DeviceList list; ibv_device * device : list.all()) {
    try {
      std::ranges::move(portsOf(device), std::back_inserter(ports));
    } catch (const Error& error) {
      ports.emplace_back().device = device->name;
      ports.back().problem = error.what();
    }
  }
  return ports;
}

std::shared_ptr<Device> openDevice(const Port& port) {
  for (const DeviceList list; ibv_device * device : list.all()) {
    if (port.device == device->name) return std::make_shared<IbvDevice>(device, port);
  }
  throw SetupError(fmt::format("the RDMA device {} has gone", port.device));
}

}  // namespace wigwag::detail::verbs
