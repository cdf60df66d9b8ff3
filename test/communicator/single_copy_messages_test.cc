// Large messages on one host, which the receiver reads where they lie. In a new group, the first
// messages of each size are single copies.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <wigwag/shared_buffer.h>

#include <csignal>
#include <deque>
#include <thread>

#include "communicator/p2p/message_reader.h"
#include "test/communicator/helpers.h"
#include "test/support/system_calls.h"

namespace wigwag::test {
namespace {

using detail::p2p::MessageOffer;

constexpr std::size_t kSliceInts = MessageOffer::kSliceBytes / sizeof(int);
constexpr std::size_t kWindowInts = MessageOffer::kWindowBytes / sizeof(int);
constexpr std::size_t kLongMessage = kWindowInts + 2 * kSliceInts + 3;

// The parameter says whether the sender's memory is a SharedBuffer.
class SingleCopyMessages : public testing::TestWithParam<bool> {
 protected:
  struct Message {
    Message(int seed, std::size_t count)
        : own(patternOf<int>(seed, count)), shared(GetParam() ? (count + 1) * sizeof(int) : 0) {
      values = GetParam() ? shared.as<int>().last(count) : std::span(own);
      if (GetParam()) std::ranges::copy(own, values.begin());
    }

    std::vector<int> own;
    SharedBuffer shared;
    std::span<int> values;
  };

  static void exchange(Communicator& world, std::size_t count) {
    const int other = 1 - world.rank();
    const Message message(world.rank(), count);
    std::vector<int> arrived(count + 1, -1);
    const Request receive = world.receiveAsync(std::span(arrived), other);
    world.send(message.values, other);
    std::ranges::fill(message.values, -2);
    EXPECT_EQ(receive.received().count, count);
    EXPECT_EQ(arrived.back(), -1);
    arrived.pop_back();
    EXPECT_TRUE(arrived == patternOf<int>(other, count)) << count;
  }

  // Once this returns, the receiver can read the message though this process does nothing more.
  static Request offer(Communicator& world, const Message& message) {
    Request send = world.sendAsync(message.values, 1);
    const std::array<int, 1> behindIt{};
    world.send(std::span(behindIt), 1, /*tag=*/1);
    return send;
  }

  // Returns once the first `count` elements are there, which takes no help from the sender.
  static Request receiveUpTo(Communicator& world, std::vector<int>& arrived, std::size_t count) {
    Request receive = world.receiveAsync(std::span(arrived), 0);
    const int expected = patternOf<int>(0, count).back();
    waitUntil([&] {
      int value = -1;  // the kernel reads it, since another thread is writing
      detail::os::PeerProcess::self().read(reinterpret_cast<std::byte*>(&value),
                                           reinterpret_cast<std::uintptr_t>(&arrived[count - 1]),
                                           sizeof value);
      return value == expected;
    });
    return receive;
  }

  // Rank 1 begins `receiver` once rank 0 has stopped itself in `sender`. Rank 0 gets `signal` once
  // rank 1 has set `hasRead_`.
  void runWithStoppedSender(const std::function<void(Communicator&)>& sender,
                            const std::function<void(Communicator&)>& receiver, int signal) {
    const Shared<std::atomic<bool>> hasStopped;
    RankProcesses ranks(2, Placement::kOneHost, [&](Communicator& world) {
      if (world.rank() == 0) return sender(world);
      waitUntil([&] { return hasStopped->load(); });
      receiver(world);
    });
    ranks.awaitSignals({0});
    *hasStopped = true;
    waitUntil([&] { return hasRead_->load(); });
    ranks.signal(0, signal);
    ranks.joinAllBut(signal == SIGKILL ? std::vector{0} : std::vector<int>());
  }

  // Skips the tests that watch the kernel copy between processes, where it refuses.
  static bool canReadSibling() {
    std::ifstream scope("/proc/sys/kernel/yama/ptrace_scope");
    int level = 0;
    scope >> level;
    return level == 0 || (level < 3 && (GetParam() || geteuid() == 0));
  }

  const Shared<std::atomic<bool>> hasRead_;
};

INSTANTIATE_TEST_SUITE_P(, SingleCopyMessages, testing::Bool(),
                         [](const auto& test) { return test.param ? "Shared" : "Private"; });

TEST_P(SingleCopyMessages, ArriveWholeAtEveryLengthWhileBothWaysAreTried) {
  RankProcesses(2, Placement::kOneHost, [](Communicator& world) {
    for (const std::size_t count : {kSliceInts - 1, kSliceInts, kWindowInts + 1, kLongMessage})
      exchange(world, count);
    for (std::size_t count = 4097; count < 4110; ++count) exchange(world, count);
  }).joinAllBut();
}

TEST_P(SingleCopyMessages, MayBePendingTogetherAndMatchInAnyOrder) {
  runRanks(2, Placement::kOneHost, [](Communicator& world) {
    constexpr int kMessages = 12;
    const auto countOf = [](int tag) { return tag % 4 == 0 ? kLongMessage : 5000U + tag; };
    std::deque<Message> messages;
    std::vector<Request> requests;
    for (int i = 0; i < kMessages; ++i) {
      const int tag = world.rank() == 0 ? i : kMessages - 1 - i;
      const std::span values = messages.emplace_back(tag + world.rank(), countOf(tag)).values;
      // A strided receive is staged, between those that are not.
      const auto strided = ArrayDescriptor::of(&values.back(), {{values.size(), -4}});
      requests.push_back(world.rank() == 0 ? world.sendAsync(values, 1, tag)
                         : tag % 3 == 1    ? world.receiveArrayAsync(strided, 0, tag)
                                           : world.receiveAsync(values, 0, tag));
    }
    for (const Request& request : requests) request.wait();
    for (int tag = 0; tag < kMessages && world.rank() == 1; ++tag) {
      const std::span values = messages[kMessages - 1 - tag].values;
      if (tag % 3 == 1) std::ranges::reverse(values);
      EXPECT_TRUE(std::ranges::equal(values, patternOf<int>(tag, countOf(tag)))) << tag;
    }
  });
}

TEST_P(SingleCopyMessages, AreStagedIfTheReceiverMayNeitherReadNorMap) {
  RankProcesses(2, Placement::kOneHost, [](Communicator& world) {
    exchange(world, 1);  // makes the link
    if (world.rank() == 1) {
      refuseSystemCall(SYS_process_vm_readv);
      refuseSystemCall(SYS_openat);
    }
    for (int round = 0; round < 2; ++round) exchange(world, kLongMessage);
  }).joinAllBut();
}

TEST_P(SingleCopyMessages, DoNotAskTheKernelIfThatIsTurnedOffOrThePeerIsOnAnotherHost) {
  for (const Placement placement : {Placement::kOneHost, Placement::kTcp}) {
    Options options = testOptions();
    options.processVmReadv = placement != Placement::kOneHost;
    const auto body = [](Communicator& world) {
      refuseSystemCall(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS);
      exchange(world, kSliceInts);
    };
    RankProcesses(2, placement, body, options).joinAllBut();
  }
}

TEST_P(SingleCopyMessages, OutliveASenderThatIsKilledAsItsSendReturns) {
  RankProcesses(2, Placement::kOneHost, [](Communicator& world) {
    const Message message(world.rank(), kLongMessage);
    if (world.rank() == 0) {
      world.send(message.values, 1);
      raise(SIGKILL);
    }
    world.receive(message.values, 0);
    EXPECT_TRUE(std::ranges::equal(message.values, patternOf<int>(0, kLongMessage)));
  }).joinAllBut({0});
}

// The shorter message has then been read to its end, and lacks only the confirmation.
TEST_P(SingleCopyMessages, FailIfTheSenderDiesInMidCopy) {
  if (!canReadSibling()) GTEST_SKIP() << "the kernel refuses";
  for (const std::size_t count : {kSliceInts, kLongMessage}) {
    *hasRead_ = false;
    const auto sender = [&](Communicator& world) {
      const Message message(0, count);
      const Request send = offer(world, message);
      raise(SIGSTOP);
    };
    const auto receiver = [&](Communicator& world) {
      std::vector<int> arrived(count, -1);
      const Request receive = receiveUpTo(world, arrived, std::min(count, kWindowInts));
      EXPECT_FALSE(receive.waitFor(1ms));
      *hasRead_ = true;
      EXPECT_THAT(errorOf<PeerError>([&] { receive.wait(); }).ranks(), ElementsAre(0));
      EXPECT_EQ(arrived.back() == -1, count > kWindowInts) << "only touched pages may be read";
    };
    runWithStoppedSender(sender, receiver, SIGKILL);
  }
}

TEST_P(SingleCopyMessages, TimeOutIfTheSenderFreezesInMidCopy) {
  if (!canReadSibling()) GTEST_SKIP() << "the kernel refuses";
  const auto sender = [&](Communicator& world) {
    const Message message(0, kLongMessage);
    const Request send = offer(world, message);
    raise(SIGSTOP);
  };
  const auto receiver = [&](Communicator& world) {
    std::vector<int> arrived(kLongMessage, -1);
    const Request receive = receiveUpTo(world, arrived, kWindowInts);
    receive.setTimeout(50ms);
    EXPECT_THAT(errorOf<TimeoutError>([&] { receive.wait(); }).ranks(), ElementsAre(0));
    *hasRead_ = true;
  };
  runWithStoppedSender(sender, receiver, SIGKILL);
}

// Its message has met the receive, so the receive is waited for and not withdrawn.
TEST_P(SingleCopyMessages, AreFinishedByAReceiveThatIsDroppedInMidCopy) {
  if (!canReadSibling()) GTEST_SKIP() << "the kernel refuses";
  const auto sender = [&](Communicator& world) {
    const Message message(0, kLongMessage);
    const Request send = offer(world, message);
    raise(SIGSTOP);
    send.wait();
  };
  const auto receiver = [&](Communicator& world) {
    std::vector<int> arrived(kLongMessage, -1);
    Request receive = receiveUpTo(world, arrived, kWindowInts);
    const std::jthread watcher([&] {
      awaitBlockedOn(world, 0, 0ms);
      *hasRead_ = true;
    });
    receive = {};
    EXPECT_TRUE(arrived == patternOf<int>(0, kLongMessage));
  };
  runWithStoppedSender(sender, receiver, SIGCONT);
}

TEST_P(SingleCopyMessages, FailTheSendIfTheReceiverDiesOrAbortsInMidCopy) {
  if (!canReadSibling()) GTEST_SKIP() << "the kernel refuses";
  for (const bool dies : {false, true}) {
    const Shared<std::atomic<bool>> hasStopped;
    RankProcesses ranks(2, Placement::kOneHost, [&](Communicator& world) {
      if (world.rank() == 0) {
        const Message message(0, kLongMessage);
        const Request send = offer(world, message);
        raise(SIGSTOP);
        EXPECT_THAT(errorOf<Error>([&] { send.wait(); }).what(),
                    HasSubstr(dies ? "died" : "the test"));
        return;
      }
      waitUntil([&] { return hasStopped->load(); });
      std::vector<int> arrived(kLongMessage, -1);
      const Request receive = receiveUpTo(world, arrived, kWindowInts);
      if (dies) raise(SIGKILL);
      world.abort("the test");
      EXPECT_THROW(receive.wait(), AbortError);
      *hasRead_ = true;
    });
    ranks.awaitSignals({0});
    *hasStopped = true;
    dies ? ranks.awaitSignals({1}) : waitUntil([&] { return hasRead_->load(); });
    ranks.signal(0, SIGCONT);
    ranks.joinAllBut(dies ? std::vector{1} : std::vector<int>());
  }
}

// The sender's caller overwrites its buffer as soon as its send has ended, in whichever way.
TEST_P(SingleCopyMessages, YieldNoWrongDataIfTheSenderAbortsAtAnyMoment) {
  for (int round = 0; round < 8; ++round) {
    const Shared<std::atomic<int>> begun;
    RankProcesses(2, Placement::kOneHost, [&](Communicator& world) {
      const std::jthread aborter([&] {
        if (world.rank() != 0) return;
        waitUntil([&] { return *begun > round % 3; });
        world.abort("the test");
      });
      const std::vector<int> expected = patternOf<int>(0, kLongMessage);
      const Message message(0, kLongMessage);
      try {
        for (;;) {
          if (world.rank() == 0) {
            world.send(message.values, 1);
          } else {
            std::ranges::fill(message.values, -1);
            ++*begun;
            world.receive(message.values, 0);
            ASSERT_TRUE(std::ranges::equal(message.values, expected));
          }
        }
      } catch (const AbortError&) {
        std::ranges::fill(message.values, -2);
      }
    }).joinAllBut();
  }
}

TEST(SingleCopyMessage, IsNotConfirmedByASenderThatHasFreedItsSharedBuffer) {
  SharedBuffer buffer(MessageOffer::kSliceBytes);
  const std::span<const std::byte> message = buffer.as<std::byte>();
  const MessageOffer offer = MessageOffer::make(detail::os::PeerProcess::self(), message);
  offer.prepareToConfirm(message, message.size());
  buffer = {};
  EXPECT_THROW(offer.prepareToConfirm(message, message.size()), ArgumentError);
}

// There the sender's pid may be that of another process.
TEST(SingleCopyMessage, IsNotReadFromAnotherPidNamespace) {
  using namespace detail::p2p;
  detail::engines::PeerMappings mappings;
  const std::vector<std::byte> message(MessageOffer::kSliceBytes);
  for (const bool isSame : {false, true}) {
    MessageReader reader(mappings, 1, {});
    const MessageOffer offer =
        MessageOffer::make(isSame ? reader.self() : detail::os::PeerProcess(), message);
    const auto bytes = std::as_bytes(std::span(&offer, 1));
    const UnexpectedMessage offered{{.kind = P2pHeader::Kind::kOffer, .bytes = message.size()},
                                    0,
                                    {bytes.begin(), bytes.end()}};
    EXPECT_EQ(reader.accept(offered, std::make_shared<P2pRequest>(
                                         std::weak_ptr<detail::progress::Pollable>())),
              isSame);
  }
}

// So it is the sender, and not the receiver, that hangs on a file whose server does not answer.
TEST(SingleCopyMessage, HasItsPagesTouchedBeforeTheyMayBeRead) {
  constexpr std::size_t kSmallestPage = 4096;  // QEMU's `mincore` counts in the host's pages
  const detail::os::SharedMemory file(detail::os::SharedMemory::createSparseFile(5 << 20));
  const std::span<const std::byte> message(file.data(), file.size());
  const MessageOffer offer = MessageOffer::make(detail::os::PeerProcess::self(), message);
  for (std::size_t read = 0; read < message.size(); read += MessageOffer::kSliceBytes) {
    if (read > 0) offer.prepareToConfirm(message, read);
    const std::size_t readable = std::min(message.size(), read + MessageOffer::kWindowBytes);
    std::vector<unsigned char> isResident(readable / kSmallestPage, 1);
    ASSERT_EQ(mincore(file.data(), readable, isResident.data()), 0);
    EXPECT_THAT(isResident, testing::Each(1)) << read;
  }
}

}  // namespace
}  // namespace wigwag::test
