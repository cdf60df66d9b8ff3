#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>

#include "test/transport/link_contract.h"
#include "test/transport/verbs/model/model.h"
#include "transport/verbs/verbs_provider.h"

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

// For what only the model can stage. It ends every fault, and checks that no handle is left.
class ModelTest : public testing::Test {
 protected:
  ~ModelTest() override;
  void TearDown() override;

  Model& model_ = *fabric().model;
};

struct TemporaryFolder {
  TemporaryFolder();
  ~TemporaryFolder() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

detail::verbs::VerbsProvider& verbsOf(const detail::mesh::Mesh& mesh);

// Two meshes, joined by an RDMA link. Unless it `isResumed`, that is the provider's own.
struct RdmaPair {
  // Without `pinsTransfers`, only registered memory goes with no copy.
  explicit RdmaPair(const DeviceChoice& devices, bool pinsTransfers = true, bool isResumed = false);

  detail::verbs::VerbsProvider& providerOf(int side) const { return *providers[side]; }
  // Returns once no queue pair of that side is being connected.
  void awaitConnects(int side) const;
  std::shared_ptr<void> registerWith(int side, detail::transport::Bytes bytes) const;

  std::array<std::shared_ptr<detail::transport::TestMesh>, 2> meshes;
  std::array<detail::verbs::VerbsProvider*, 2> providers{};
  detail::transport::LinkPair links;
};

// Makes a link, checks it, and describes its rails.
std::string railsBetween(const DeviceChoice& devices);

}  // namespace wigwag::test
