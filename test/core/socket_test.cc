#include "core/os/socket.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <wigwag/error.h>

#include "core/os/system.h"

namespace wigwag::detail {
namespace {

TEST(SocketAddress, ParsesNumbersAndNothingElse) {
  EXPECT_EQ(os::SocketAddress::parse("10.0.0.2", 50001)->toString(), "10.0.0.2:50001");
  EXPECT_EQ(os::SocketAddress::parse("[FD00::2]", 1)->withPort(80).toString(), "[fd00::2]:80");
  EXPECT_EQ(os::SocketAddress::parse("fe80::2%lo", 1)->host(), "fe80::2%lo");
  for (const char* text : {"", "node-a", "10.0.0", "10.0.0.2:80", "[10.0.0.2]", "[", "fe80::2%"}) {
    EXPECT_FALSE(os::SocketAddress::parse(text, 1)) << text;
  }
  for (const char* text : {"127.0.1.1", "::1", "::ffff:127.0.0.1"}) {
    EXPECT_TRUE(os::SocketAddress::parse(text, 1)->isLoopback()) << text;
  }
  EXPECT_FALSE(os::SocketAddress::any(AF_INET6, 1).isLoopback());
  EXPECT_EQ(os::SocketAddress::abstractUnix("name").toString(), "@name");
  EXPECT_THROW(os::SocketAddress::abstractUnix(std::string(108, 'x')), ArgumentError);
}

TEST(Socket, ReportsAClosedPeerWithoutASignal) {
  const auto address =
      os::SocketAddress::abstractUnix(fmt::format("wigwag-test-{}", os::randomId()));
  const os::FileDescriptor listener = os::tryListen(address);
  const os::FileDescriptor near = os::startConnect(address);
  EXPECT_EQ(os::connectError(near), 0);
  EXPECT_TRUE(os::isSameUser(near));
  char byte = 0;
  EXPECT_EQ(os::receiveSome(near, &byte, 1), 0U);

  EXPECT_EQ(os::sendSome(os::tryAccept(listener), "x", 1), 1U);
  EXPECT_EQ(os::sendSome(near, "y", 1), std::nullopt);
  EXPECT_EQ(os::receiveSome(near, &byte, 1), 1U);
  EXPECT_EQ(byte, 'x');
  EXPECT_EQ(os::receiveSome(near, &byte, 1), std::nullopt);
}

TEST(Socket, CountsAConnectionToItselfAsRefused) {
  const auto socket = os::FileDescriptor::open(
      "socket", [] { return ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  os::SocketAddress address = os::SocketAddress::loopback(AF_INET, 0);
  ASSERT_EQ(bind(socket.get(), address.data(), address.size()), 0);
  address = os::localAddress(socket);
  if (connect(socket.get(), address.data(), address.size()) != 0) {
    GTEST_SKIP() << "this kernel refuses it too";
  }
  EXPECT_EQ(os::connectError(socket), ECONNREFUSED);
}

}  // namespace
}  // namespace wigwag::detail
