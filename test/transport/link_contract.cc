#include "test/transport/link_contract.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <future>
#include <random>
#include <thread>

#include "core/hash.h"
#include "core/os/socket.h"

namespace wigwag::detail::transport {
namespace {

void sleepOn(Link& link, bool forRoom) {
  auto wanted = link.armForSleep(forRoom);
  if (wanted && wanted->fd < 0) wanted.reset();  // the mesh would wake its observer
  const bool woke = !wanted || os::pollUntil({&*wanted, 1}, deadlineAfter(kTestTimeout));
  link.disarm();
  if (!woke) throw std::runtime_error("a wake-up was lost");
}

std::size_t sendOnce(Link& link, Bytes bytes) { return link.send({&bytes, 1}); }

}  // namespace

LinkKind throughMesh(const Placement& placement) {
  return {placement.name, [placement] {
            const auto a = std::make_shared<TestMesh>(placement.optionsOf(0));
            const auto b = std::make_shared<TestMesh>(placement.optionsOf(1));
            introduce(*a, *b);
            return LinkPair{{a, &a->awaitLink((*a)->peer((*b)->self()))},
                            {b, &b->awaitLink((*b)->peer((*a)->self()))}};
          }};
}

std::pair<os::FileDescriptor, os::FileDescriptor> connectedSockets() {
  const os::FileDescriptor listener = os::tryListen(os::SocketAddress::loopback(AF_INET, 0));
  os::FileDescriptor near = os::startConnect(os::localAddress(listener));
  os::pollUntil(listener, POLLIN, deadlineAfter(kTestTimeout));
  return {std::move(near), os::tryAccept(listener)};
}

Data patternOf(std::uint64_t seed, std::size_t bytes) {
  Data data(bytes + 8);
  for (std::size_t at = 0; at < bytes; at += 8) {
    const std::uint64_t word = mix(seed << 40, at);
    std::memcpy(&data[at], &word, sizeof word);
  }
  data.resize(bytes);
  return data;
}

bool same(const Data& left, const Data& right) {
  return left.size() == right.size() &&
         (left.empty() || std::memcmp(left.data(), right.data(), left.size()) == 0);
}

void sendAll(Link& link, Bytes bytes) {
  while (!(bytes = bytes.subspan(sendOnce(link, bytes))).empty()) sleepOn(link, true);
}

Data receiveAll(Link& link, std::size_t bytes) {
  Data data(bytes);
  for (std::span rest(data); !rest.empty();) {
    const std::size_t got = link.receive(rest);
    rest = rest.subspan(got);
    if (got == 0) sleepOn(link, false);
  }
  return data;
}

Data exchange(Link& link, const Data& out, unsigned seed) {
  std::minstd_rand random(seed);
  const auto upTo = [&](std::size_t limit) {
    return std::min<std::size_t>(limit, random() % (std::size_t{2} << (random() % 19)));
  };
  Data in(out.size());
  Bytes toSend = out;
  std::span toFill(in);
  while (!toSend.empty() || !toFill.empty()) {
    std::array<Bytes, 3> buffers;
    Bytes rest = toSend;
    for (Bytes& buffer : buffers) {
      buffer = rest.first(upTo(rest.size()));
      rest = rest.subspan(buffer.size());
    }
    const std::size_t sent = link.send(buffers);
    toSend = toSend.subspan(sent);

    std::size_t got = std::min(upTo(toFill.size()) + 1, toFill.size());
    if (random() % 2 == 0) {
      got = link.receive(toFill.first(got));
    } else if (got > 0) {
      const Bytes view = link.peek(got);
      got = std::min(got, view.size());
      std::copy_n(view.begin(), got, toFill.begin());
      link.consume(got);
    }
    toFill = toFill.subspan(got);
    if (sent == 0 && got == 0) sleepOn(link, !toSend.empty());
  }
  return in;
}

TEST_P(Links, CarryBytesInOrderBothWaysAtOnce) {
  const Data fromA = patternOf(1, 12'000'001);
  const Data fromB = patternOf(2, fromA.size());
  std::jthread other([&] { EXPECT_TRUE(same(exchange(b_, fromB, 7), fromA)); });
  EXPECT_TRUE(same(exchange(a_, fromA, 8), fromB));
}

TEST_P(Links, TakeAnyNumberOfBuffersInOneCall) {
  const Data data = patternOf(3, 3000);
  std::vector<Bytes> buffers;
  for (std::size_t at = 0; at < data.size(); at += 10)
    buffers.push_back(Bytes(data).subspan(at, 10));
  EXPECT_EQ(a_.send({}), 0);
  ASSERT_EQ(a_.send(buffers), data.size());
  EXPECT_EQ(receiveAll(b_, data.size()), data);
}

TEST_P(Links, ShowNothingAndStayAsleepWhileNothingIsSent) {
  std::array<std::byte, 8> target{};
  EXPECT_TRUE(a_.peek(8).empty());
  EXPECT_EQ(a_.receive(target), 0);
  auto wanted = a_.armForSleep(false);
  ASSERT_TRUE(wanted);
  EXPECT_EQ(poll(&*wanted, 1, 20), 0);
  a_.disarm();
}

TEST_P(Links, LoseNoWakeUpInAPingPong) {
  constexpr int kRounds = 2000;
  std::jthread other([&] {
    for (int round = 0; round < kRounds; ++round) sendAll(b_, receiveAll(b_, 40));
  });
  for (int round = 0; round < kRounds; ++round) {
    const Data ball = patternOf(round, 40);
    sendAll(a_, ball);
    EXPECT_EQ(receiveAll(a_, ball.size()), ball);
  }
}

TEST_P(Links, WakeASleeperThoughAnotherHasComeAndGone) {
  auto first = a_.armForSleep(false);
  ASSERT_TRUE(first);
  a_.armForSleep(false);
  a_.disarm();
  sendAll(b_, patternOf(4, 1));
  EXPECT_TRUE(os::pollUntil({&*first, 1}, deadlineAfter(kTestTimeout)));
  a_.disarm();
}

TEST_P(Links, DoNotSleepOnBytesThatAreHalfRead) {
  sendAll(b_, patternOf(5, 100));
  receiveAll(a_, 1);
  EXPECT_FALSE(a_.armForSleep(false));
  a_.disarm();
}

TEST_P(Links, PushBackWhenFullAndWakeWhenThereIsRoom) {
  const Data data = patternOf(6, 32 << 20);
  Bytes rest = data;
  while (const std::size_t sent = sendOnce(a_, rest)) rest = rest.subspan(sent);
  ASSERT_FALSE(rest.empty());
  std::jthread other([&] { EXPECT_TRUE(same(receiveAll(b_, data.size()), data)); });
  sendAll(a_, rest);
}

TEST_P(Links, HandOutEveryByteBeforeTheEnd) {
  const Data data = patternOf(7, 50'000);
  sendAll(a_, data);
  a_.close(deadlineAfter(kTestTimeout));
  EXPECT_EQ(receiveAll(b_, data.size()), data);
  EXPECT_THROW(receiveAll(b_, 1), LinkClosed);
}

TEST_P(Links, DeliverAfterTheSenderHasGoneWithUnreadArrivals) {
  sendAll(b_, patternOf(8, 1000));
  const Data data = patternOf(9, 8 << 20);
  const std::size_t sent = sendOnce(a_, data);
  const auto left = std::async(std::launch::async, [&] {
    a_.close(deadlineAfter(kTestTimeout));
    pair_.a.reset();
  });
  // Either it leaves at once, or its link must wait for this side to read.
  left.wait_for(std::chrono::milliseconds(100));
  EXPECT_TRUE(same(receiveAll(b_, sent), patternOf(9, sent)));
  EXPECT_THROW(receiveAll(b_, 1), LinkClosed);
  EXPECT_THROW(sendAll(b_, patternOf(10, 32 << 20)), LinkClosed);  // and raises no SIGPIPE
}

}  // namespace wigwag::detail::transport
