#include "test/transport/verbs/fabric.h"

#include <dlfcn.h>
#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iostream>

#include "test/transport/faulty_provider.h"

namespace wigwag::test {
namespace {

constexpr int kSkipped = 77;

DeviceChoice choiceIn(const char* variable) {
  const char* value = std::getenv(variable);
  const std::string words = value == nullptr ? "" : value;
  return {words.substr(0, words.find(' ')), words.substr(words.find(' ') + 1)};
}

// Once the model is loaded, it is what any later dlopen of libibverbs finds.
Fabric findFabric() {
  const char* path = std::getenv("WIGWAG_TEST_RDMA_MODEL");
  if (path == nullptr) {
    return {nullptr, choiceIn("WIGWAG_TEST_RDMA_JOINED"), choiceIn("WIGWAG_TEST_RDMA_RAILS"),
            choiceIn("WIGWAG_TEST_RDMA_APART")};
  }
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return {reinterpret_cast<decltype(&wigwagRdmaModel)>(dlsym(library, "wigwagRdmaModel"))(),
          {"roce0", "roce0b"},
          {"roce0,roce1", "roce0,roce1"},
          {"roce0", "roce1"}};
}

}  // namespace

const Fabric& fabric() {
  static const Fabric found = findFabric();
  return found;
}

std::size_t Fabric::trafficOf(const std::string& device) const {
  if (model != nullptr) return model->bytesSentBy(device);
  const std::string port = "/sys/class/infiniband/" + device + "/ports/1/";
  std::size_t count = 0;
  if (!(std::ifstream(port + "hw_counters/sent_pkts") >> count)) {
    std::ifstream(port + "counters/port_xmit_packets") >> count;
  }
  return count;
}

void Fabric::holdThisThreadToTheLimit() const {
  if (model != nullptr) return model->holdThisThreadToTheLimit();
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> rights{};
  ASSERT_EQ(syscall(SYS_capget, &header, rights.data()), 0);
  rights[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  ASSERT_EQ(syscall(SYS_capset, &header, rights.data()), 0);
}

void ModelTest::TearDown() {
  model_.holdWrites(false);
  model_.holdConnects(false);
  model_.cutCables(false);
  model_.cutCableOf({});
  model_.limitPackets(4096);
  for (const char* device : {"roce0", "roce0b", "roce1"}) {
    model_.failConnects(device, 0);
    model_.setPortDown(device, false);
    model_.moveAddress(device, false);
    model_.failDevice(device, false);
  }
  model_.copyOnFork(true);
  model_.hideDevices(false);
  model_.showRareDevices(false);
}

ModelTest::~ModelTest() { EXPECT_EQ(model_.openHandles(), 0); }

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "wigwag-verbs-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  path = name;
}

detail::verbs::VerbsProvider& verbsOf(const detail::mesh::Mesh& mesh) {
  return dynamic_cast<detail::verbs::VerbsProvider&>(*mesh.providers().front());
}

RdmaPair::RdmaPair(const DeviceChoice& devices, bool pinsTransfers, bool isResumed) {
  static LinkFaults bare;
  bare.areResumed = false;
  for (int side = 0; side < 2; ++side) {
    Options options;
    options.transport = Transport::kVerbs;
    options.rdmaDevices = devices[side];
    detail::transport::Providers all = detail::transport::builtInProviders(options);
    providers[side] = &dynamic_cast<detail::verbs::VerbsProvider&>(*all.front());
    meshes[side] = std::make_shared<detail::transport::TestMesh>(
        options, isResumed ? std::move(all) : faultyProviders(std::move(all), bare));
  }
  detail::transport::TestMesh& a = *meshes[0];
  detail::transport::TestMesh& b = *meshes[1];
  introduce(a, b);
  for (int side = 0; side < 2; ++side) {
    // The rings get a quarter of this, and what they leave is for pinning single transfers.
    detail::MemoryBudget budget(pinsTransfers ? 12 << 20 : 3 << 20);
    const std::array members{a->self(), b->self()};
    providerOf(side).prepareGroup(members.at(side), members, budget).commit({});
  }
  links = {{meshes[0], &a.awaitLink(a->peer(b->self()))},
           {meshes[1], &b.awaitLink(b->peer(a->self()))}};
  EXPECT_TRUE(a->providerFor(b->self()).name().ends_with("verbs"));
}

std::shared_ptr<void> RdmaPair::registerWith(int side, detail::transport::Bytes bytes) const {
  return providerOf(side).registerMemory(bytes);
}

void RdmaPair::awaitConnects(int side) const {
  detail::transport::pollUntilTrue([&] { return providerOf(side).connectThreads().isIdle(); });
}

std::string railsBetween(const DeviceChoice& devices) {
  const RdmaPair pair(devices);
  const detail::transport::Data data = detail::transport::patternOf(6, 100);
  detail::transport::sendAll(*pair.links.a, data);
  EXPECT_EQ(detail::transport::receiveAll(*pair.links.b, data.size()), data);
  return pair.providerOf(0).statusOf((*pair.meshes[1])->self().id).detail;
}

}  // namespace wigwag::test

int main(int count, char** arguments) {
  testing::InitGoogleTest(&count, arguments);
  try {
    wigwag::Options options;
    options.rdmaDevices = wigwag::test::fabric().joined[0];
    wigwag::detail::verbs::VerbsProvider(options).openDevices();
  } catch (const wigwag::SetupError& error) {
    std::cout << "Skipped: " << error.what() << "\n";
    return wigwag::test::kSkipped;
  }
  return RUN_ALL_TESTS();
}
