#include <array>
#include <atomic>
#include <latch>
#include <set>

#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(Messages);

constexpr std::array<std::size_t, 7> kLengths = {0, 1, 4096, 4097, 70'000, 150'000, 700'001};

TEST_P(Messages, ArriveWholeAroundARingAtEveryLength) {
  runRanks(3, GetParam(), [](Communicator& world) {
    const int from = (world.rank() + 2) % 3;
    for (const std::size_t count : kLengths) {
      const auto sent = patternOf<int>(world.rank(), count);
      std::vector<int> got(count + 3, -1);
      const Request sending = world.sendAsync(std::span(sent), (world.rank() + 1) % 3, 7);
      const Received received = world.receive(std::span(got), from, 7);
      sending.wait();
      EXPECT_EQ(received.source, from);
      EXPECT_EQ(received.count, count);
      auto expected = patternOf<int>(from, count);
      expected.resize(count + 3, -1);
      EXPECT_TRUE(got == expected) << count;
    }
  });
}

TEST_P(Messages, MatchByTagInAnyOrder) {
  runRanks(2, GetParam(), [](Communicator& world) {
    std::vector<std::vector<int>> buffers;
    std::vector<Request> requests;
    buffers.reserve(kLengths.size());
    for (int i = 0; i < std::ssize(kLengths); ++i) {
      const int tag = world.rank() == 0 ? i : static_cast<int>(kLengths.size()) - 1 - i;
      const auto expected = patternOf<int>(tag, kLengths.at(static_cast<std::size_t>(tag)));
      if (world.rank() == 0) {
        requests.push_back(world.sendAsync(std::span(buffers.emplace_back(expected)), 1, -tag));
      } else {
        std::vector<int> got(expected.size());
        world.receive(std::span(got), 0, -tag);
        EXPECT_TRUE(got == expected) << tag;
      }
    }
    for (const Request& request : requests) request.wait();
  });
}

TEST_P(Messages, WithOneSourceAndTagStayInOrder) {
  runRanks(2, GetParam(), [](Communicator& world) {
    const auto lengthOf = [](std::size_t i) -> std::size_t { return i % 7 == 3 ? 9000 : 1 + i; };
    std::vector<std::vector<std::size_t>> buffers(600);
    std::vector<Request> requests;
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      buffers[i].assign(world.rank() == 0 ? lengthOf(i) : 9000, world.rank() == 0 ? i : 0);
      requests.push_back(world.rank() == 0 ? world.sendAsync(std::span(buffers[i]), 1)
                                           : world.receiveAsync(std::span(buffers[i]), 0));
    }
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const Received received = requests[i].received();
      if (world.rank() == 0) continue;
      ASSERT_EQ(received.count, lengthOf(i));
      ASSERT_EQ(buffers[i][received.count - 1], i);
    }
  });
}

TEST_P(Messages, ComeFromAnySourceOrFromASet) {
  runRanks(5, GetParam(), [](Communicator& world) {
    std::array value{100 + world.rank()};
    if (world.rank() != 0) return world.send(std::span(value), 0, 5);
    const auto takeTwo = [&](const std::function<Received()>& receive) {
      std::set<int> sources;
      for (int i = 0; i < 2; ++i) {
        const Received received = receive();
        EXPECT_EQ(value[0], 100 + received.source);
        sources.insert(received.source);
      }
      return sources;
    };
    EXPECT_THAT(takeTwo([&] { return world.receive(std::span(value), std::array{4, 2}, 5); }),
                ElementsAre(2, 4));
    EXPECT_THAT(takeTwo([&] { return world.receive(std::span(value), kAnySource, 5); }),
                ElementsAre(1, 3));
  });
}

TEST_P(Messages, ReachOneself) {
  runRanks(2, GetParam(), [](Communicator& world) {
    for (const std::size_t count : kLengths) {
      const auto sent = patternOf<int>(world.rank(), count);
      std::vector<int> got(count);
      const Request sending = world.sendAsync(std::span(sent), world.rank());
      EXPECT_EQ(world.receive(std::span(got), kAnySource).source, world.rank());
      EXPECT_TRUE(got == sent);
    }
  });
}

TEST_P(Messages, MoveWithNobodyWaiting) {
  runRanks(2, GetParam(), [](Communicator& world) {
    auto values = patternOf<int>(world.rank(), 2'000'000);
    const Request request = world.rank() == 0 ? world.sendAsync(std::span(values), 1)
                                              : world.receiveAsync(std::span(values), 0);
    waitUntil([&] { return request.isDone(); });
    EXPECT_TRUE(values == patternOf<int>(0, values.size()));
  });
}

// Rank 1 neither waits nor asks, right after a run of messages for which it did wait. The sends are
// more than its credit, so they end only if its progress thread takes the receives over.
TEST_P(Messages, ThatAreSmallMoveWithNobodyWaitingOrAsking) {
  constexpr int kMessages = 40;
  std::atomic<int> roundsSent = 0;
  runRanks(2, GetParam(), [&](Communicator& world) {
    const std::vector<int> pattern = patternOf<int>(0, 4096);
    const int other = 1 - world.rank();
    for (int round = 0; round < 3; ++round) {
      std::vector<std::vector<int>> arrived(kMessages, std::vector<int>(pattern.size()));
      for (int i = 0; i < 100; ++i) {
        const Request receive = world.receiveAsync(std::span(arrived[0]), other, 1);
        world.sendAsync(std::span(pattern).first(1), other, 1).wait();
        receive.wait();
      }
      if (world.rank() == 0) {
        for (int i = 0; i < kMessages; ++i) world.send(std::span(pattern), 1);
        ++roundsSent;
        continue;
      }
      std::vector<Request> receives;
      for (std::vector<int>& one : arrived)
        receives.push_back(world.receiveAsync(std::span(one), 0));
      waitUntil([&] { return roundsSent > round; });
      for (const Request& receive : receives) receive.wait();
      EXPECT_THAT(arrived, testing::Each(pattern));
    }
  });
}

// The caller may hold a lock that the callback takes.
TEST_P(Messages, RunNoCallbackInsideTheCallThatStartsOne) {
  runRanks(1, GetParam(), [](Communicator& world) {
    const std::thread::id caller = std::this_thread::get_id();
    for (int i = 0; i < 100; ++i) {
      std::array<int, 1> sent{i};
      std::array<int, 1> arrived{};
      std::atomic<bool> isStarting = true;
      const Request receive = world.receiveAsync(std::span(arrived), 0);
      receive.onDone([&](const std::exception_ptr&) {
        EXPECT_FALSE(std::this_thread::get_id() == caller && isStarting);
      });
      const Request send = world.sendAsync(std::span(sent), 0);
      isStarting = false;
      receive.wait();
      EXPECT_EQ(arrived, sent);
    }
  });
}

TEST_P(Messages, ThatNobodyExpectsWaitAtTheSenderAndHoldUpNoCollective) {
  runRanks(2, GetParam(), [](Communicator& world) {
    constexpr int kMessages = 2000;
    auto values = patternOf<int>(world.rank(), 2048);
    std::vector<Request> sends;
    std::array<int, 1> mark{};
    if (world.rank() == 0) {
      for (int i = 0; i < kMessages; ++i) sends.push_back(world.sendAsync(std::span(values), 1));
      world.send(std::span(mark), 1, 1);
      const auto taken = std::ranges::count_if(sends, &Request::isDone);
      EXPECT_LE(taken * 8192, 256 << 10) << "bytes that the receiver holds unasked";
    } else {
      world.receive(std::span(mark), 0, 1);
    }
    expectAllreduceWorks(world, 300'000);
    for (int i = 0; world.rank() == 1 && i < kMessages; ++i) world.receive(std::span(values), 0);
    EXPECT_TRUE(values == patternOf<int>(0, values.size()));
  });
}

TEST_P(Messages, ThatAreSmallNeverWaitForAReceiverThatHoldsNone) {
  runRanks(3, GetParam(), [](Communicator& world) {
    for (int round = 0; round < 8; ++round) {
      const auto sent = patternOf<int>(round, 4096);
      for (int i = 0; world.rank() == 0 && i < 13; ++i) world.send(std::span(sent), 1);
      world.barrier();
      for (int i = 0; world.rank() == 1 && i < 13; ++i) {
        std::vector<int> got(4096);
        world.receive(std::span(got), 0);
        ASSERT_EQ(got, sent);
      }
      if (round % 2 == 0) world.barrier();  // else the next sends begin while the receiver is full
    }
  });
}

TEST_P(Messages, ThatKeepComingKeepLaterReceivesFromTimingOut) {
  const ScopedTestClock clock;
  std::atomic<std::ptrdiff_t> received = 0;
  runRanks(2, GetParam(), [&](Communicator& world) {
    std::array<int, 30> values{};
    std::vector<Request> receives;
    world.barrier();
    world.setTimeout(20s);
    for (int& value : values) {
      if (world.rank() == 1) {
        receives.push_back(world.receiveAsync(std::span(&value, 1), 0));
        receives.back().setTimeout(20s);
        receives.back().onDone([&](const std::exception_ptr&) { ++received; });
        continue;
      }
      waitUntil([&] { return received == &value - values.data(); });
      advanceClock(900ms);
      world.send(std::span(&(value = 7), 1), 1);
    }
    for (const Request& receive : receives) receive.wait();
    EXPECT_EQ(values.back(), 7);
  });
}

TEST_P(Messages, ReachOneThreadAfterAnothersCallbackHasWaited) {
  std::latch added(1);
  std::latch waiting(1);
  std::latch returned(1);
  std::latch answered(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    std::array value{0};
    if (world.rank() == 1) {
      added.wait();
      world.barrier();
      waiting.wait();
      world.send(std::span(value), 0, 1);
      returned.wait();
      world.send(std::span(value), 0, 2);
      return answered.wait();
    }
    std::array other{0};
    const Request last = world.receiveAsync(std::span(other), 1, 2);
    const Request first = world.barrierAsync();
    first.onDone([&](const std::exception_ptr&) {
      const Request request = world.receiveAsync(std::span(value), 1, 1);
      EXPECT_FALSE(request.waitFor(10ms));  // long enough to sleep
      waiting.count_down();
      request.wait();
    });
    added.count_down();
    first.wait();
    returned.count_down();
    const auto start = Clock::now();
    waitUntil([&] { return last.isDone(); });
    answered.count_down();
    EXPECT_LT(Clock::now() - start, kPromptly);
  });
}

TEST_P(Messages, OutliveASenderThatHasLeft) {
  std::latch left(1);
  const auto store = std::make_shared<MemoryStore>();
  runThreads(3, [&](int rank) {
    std::optional<Communicator> world(std::in_place, store, rank, 3,
                                      place(testOptions(), GetParam(), rank));
    auto values = patternOf<int>(rank, 100);
    if (rank == 1) {
      world->send(std::span(values), 0);
      world.reset();
      return left.count_down();
    }
    if (rank == 2) {
      world->receive(std::span(values), 0);
    } else {
      left.wait();
      world->receive(std::span(values), 1);
      const auto error = errorOf<PeerError>([&] { world->receive(std::span(values), 1); });
      EXPECT_THAT(error.ranks(), ElementsAre(1));
      world->send(std::span(values), 2);  // the communicator is still usable
    }
    EXPECT_EQ(values, patternOf<int>(1, 100));
  });
}

TEST_P(Messages, ThatAreTooLongFailBothRanks) {
  runRanks(2, GetParam(), [](Communicator& world) {
    std::vector<int> values(world.rank() == 0 ? 100'000 : 10);
    const auto error = errorOf<MismatchError>([&] {
      if (world.rank() == 0) return world.send(std::span(values), 1);
      world.receive(std::span(values), 0);
    });
    EXPECT_THAT(error.what(), AllOf(HasSubstr("100000 int32"), HasSubstr("10 int32")));
  });
}

TEST_P(Messages, ThatAreShortFailBothRanksIfReceivesAreExact) {
  Options options = testOptions();
  options.exactReceives = true;
  for (const auto& [kind, count] : {std::pair<std::string_view, std::size_t>{"world", 0},
                                    {"world", 70'000},
                                    {"subgroup", 10},
                                    {"shrunk", 10}}) {
    const auto body = [kind = kind, count = count](Communicator& world) {
      if (kind == "subgroup") world = world.subgroup(std::array{0, 1});
      if (kind == "shrunk") world = world.shrink();
      auto values = patternOf<int>(world.rank(), count + 1);
      world.rank() == 0 ? world.send(std::span(values), 1)
                        : void(world.receive(std::span(values), 0));
      EXPECT_TRUE(values == patternOf<int>(0, count + 1));
      const auto error = errorOf<MismatchError>([&] {
        if (world.rank() == 0) world.send(std::span(values).first(count), 1);
        world.receive(std::span(values), 1 - world.rank());
      });
      EXPECT_THAT(error.what(), AllOf(HasSubstr("sent " + std::to_string(count) + " int32"),
                                      HasSubstr("expects " + std::to_string(count + 1))));
    };
    runRanks(2, GetParam(), body, options);
  }
}

TEST_P(Messages, CarryTheTypeLabelThatTheyWerePostedUnder) {
  for (const std::size_t count : {10, 70'000}) {
    for (const int source : {0, 1}) {
      runRanks(2, GetParam(), [&](Communicator& world) {
        const auto sent = patternOf<int>(source, count);
        std::vector<int> got(count);
        const auto exchange = [&](CallLabel ofSend, CallLabel ofReceive) {
          std::array<Request, 2> requests;
          if (const ScopedCallLabel label(ofSend); world.rank() == source)
            requests[0] = world.sendAsync(std::span(sent), 1);
          if (const ScopedCallLabel label(ofReceive); world.rank() == 1)
            requests[1] = world.receiveAsync(std::span(got), source);
          for (const Request& request : requests) request.wait();
          world.barrier();
        };
        exchange({.type = 7, .origin = 1}, {.type = 7, .origin = 2});
        EXPECT_TRUE(world.rank() == 0 || got == sent);
        EXPECT_THAT(errorOf<MismatchError>([&] { exchange({.type = 7}, {.type = 8}); }).what(),
                    AllOf(HasSubstr("type label 7"), HasSubstr("type label 8")));
      });
    }
  }
}

TEST_P(Messages, ThatFormAGroupCarryNoLabel) {
  runRanks(2, GetParam(), [](Communicator& world) {
    std::optional<ScopedCallLabel> label;
    if (world.rank() == 1) label.emplace(CallLabel{.type = 7});
    Communicator pair = world.subgroup(std::array{0, 1});
    label.reset();
    expectAllreduceWorks(pair);
  });
}

TEST_P(Messages, AreNotTakenByAReceiveThatWasDropped) {
  runRanks(2, GetParam(), [](Communicator& world) {
    std::array value{world.rank() + 1};
    std::array dropped{0};
    if (world.rank() == 1) (void)world.receiveAsync(std::span(dropped), 0);
    world.barrier();
    if (world.rank() == 0) return world.send(std::span(value), 1);
    world.receive(std::span(value), 0);
    EXPECT_EQ(value[0], 1);
    EXPECT_EQ(dropped[0], 0);
  });
}

TEST_P(Messages, FlowBetweenManyThreadsAtOnce) {
  runRanks(2, GetParam(), [](Communicator& world) {
    runThreads(3, [&](int thread) {
      for (int i = 0; i < 40; ++i) {
        const std::size_t count = i % 2 == 0 ? 10 : 30'000;
        const auto sent = patternOf<int>(world.rank() + thread + i, count);
        std::vector<int> got(count);
        const Request receiving = world.receiveAsync(std::span(got), 1 - world.rank(), thread);
        world.send(std::span(sent), 1 - world.rank(), thread);
        receiving.wait();
        ASSERT_TRUE(got == patternOf<int>(1 - world.rank() + thread + i, count));
        if (thread == 0) expectAllreduceWorks(world);
      }
    });
  });
}

TEST(MessageArguments, AreRefusedAndLeaveTheCommunicatorUsable) {
  runRanks(2, Placement::kOneHost, [](Communicator& world) {
    std::array value{1};
    EXPECT_THROW(world.send(std::span(value), 2), ArgumentError);
    EXPECT_THROW(world.send(std::span(value), kAnySource), ArgumentError);
    EXPECT_THROW(world.send(ConstBuffer(nullptr, 1, DataType::kInt32), 0), ArgumentError);
    EXPECT_THROW(world.receive(std::span(value), -2), ArgumentError);
    EXPECT_THROW(world.receive(std::span(value), std::span<const int>()), ArgumentError);
    expectAllreduceWorks(world);
  });
}

}  // namespace
}  // namespace wigwag::test
