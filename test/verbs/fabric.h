#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>

#include "test/transport/link_contract.h"
#include "test/verbs/model/model.h"
#include "transport/verbs/rdma.h"

namespace wigwag::test {

// Values of Options::rdmaDevices, for the even ranks and for the odd.
using DeviceChoice = std::array<std::string, 2>;

// The devices under test: the model's if WIGWAG_TEST_RDMA_MODEL names its library, or else this
// host's, as three variables describe them. Two words in one of those are a DeviceChoice.
struct Fabric {
  Model* model = nullptr;
  DeviceChoice joined;  // WIGWAG_TEST_RDMA_JOINED: they reach each other. By default, all devices.
  DeviceChoice rails;   // WIGWAG_TEST_RDMA_RAILS: two, separated by a comma. Or empty.
  DeviceChoice apart;   // WIGWAG_TEST_RDMA_APART: they do not reach each other. Or empty.

  // A count that grows with what the device sends.
  std::size_t trafficOf(const std::string& device) const;
  // Until it ends, this thread is held to the limit on locked memory, even if it is root's.
  // Soft-RoCE refuses a thread whose rights have changed since it opened the device.
  void holdThisThreadToTheLimit() const;
};

const Fabric& fabric();

// Two meshes, joined by an RDMA link.
struct RdmaPair {
  // Without `pinsBriefly`, only registered memory goes with no copy.
  explicit RdmaPair(const DeviceChoice& devices, bool pinsBriefly = true);

  std::shared_ptr<void> registerWith(int side, detail::Bytes bytes) const;

  std::array<std::shared_ptr<detail::TestMesh>, 2> meshes;
  detail::LinkPair links;
};

}  // namespace wigwag::test
