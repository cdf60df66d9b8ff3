#include "test/verbs/fabric.h"

#include <dlfcn.h>
#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iostream>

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

RdmaPair::RdmaPair(const DeviceChoice& devices, bool pinsBriefly) {
  for (int side = 0; side < 2; ++side) {
    Options options;
    options.transport = Transport::kVerbs;
    options.rdmaDevices = devices[side];
    meshes[side] = std::make_shared<detail::TestMesh>(options);
  }
  detail::TestMesh& a = *meshes[0];
  detail::TestMesh& b = *meshes[1];
  introduce(a, b);
  for (int side = 0; side < 2; ++side) {
    detail::Rdma& rdma = (*meshes[side])->rdma();
    const std::array peers{(*meshes[1 - side])->self().id};
    const std::size_t bytes = rdma.needFor(peers).preferred;
    rdma.settle(peers, rdma.pinRings(peers, pinsBriefly ? bytes : bytes / 3));
  }
  links = {{meshes[0], &a.awaitLink(a->peer(b->self()))},
           {meshes[1], &b.awaitLink(b->peer(a->self()))}};
  EXPECT_EQ(a->transportTo(b->self()), Transport::kVerbs);
}

std::shared_ptr<void> RdmaPair::registerWith(int side, detail::Bytes bytes) const {
  return (*meshes[side])->rdma().pins().add(bytes);
}

}  // namespace wigwag::test

int main(int count, char** arguments) {
  testing::InitGoogleTest(&count, arguments);
  try {
    wigwag::Options options;
    options.rdmaDevices = wigwag::test::fabric().joined[0];
    wigwag::detail::Rdma(options).needFor({});
  } catch (const wigwag::SetupError& error) {
    std::cout << "Skipped: " << error.what() << "\n";
    return wigwag::test::kSkipped;
  }
  return RUN_ALL_TESTS();
}
