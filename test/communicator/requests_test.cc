// Requests and their callbacks.

#include <array>
#include <atomic>
#include <latch>

#include "test/communicator/helpers.h"
#include "test/support/chaos.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(Requests);
WIGWAG_ON_EACH_PLACEMENT(Callbacks);

TEST_P(Requests, EndInCallOrderWithNobodyWaiting) {
  runRanks(3, GetParam(), [](Communicator& world) {
    std::vector<std::vector<float>> buffers(20);
    std::vector<Request> requests;
    std::vector<std::size_t> order;
    std::latch posted(1);
    // The first callback holds the others back until all are in place.
    const Request gate = world.rank() == 0 ? world.barrierAsync() : Request();
    if (world.rank() == 0) gate.onDone([&](const std::exception_ptr&) { posted.wait(); });
    std::array<int, 1> go{};
    if (world.rank() != 0) {
      world.receive(std::span(go), 0);
      world.barrier();
    }
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      buffers[i] = patternOf<float>(world.rank(), i % 3 == 0 ? 100'000 : i);
      requests.push_back(world.allreduceAsync(std::span(buffers[i])));
      if (world.rank() == 0)
        requests.back().onDone([&order, i](const std::exception_ptr&) { order.push_back(i); });
    }
    posted.count_down();
    for (int other = 1; world.rank() == 0 && other < 3; ++other) world.send(std::span(go), other);
    waitUntil([&] { return requests.back().isDone(); });
    for (const auto& buffer : buffers)
      EXPECT_TRUE(buffer == sumOfPatterns<float>(3, buffer.size()));
    EXPECT_EQ(order.size(), world.rank() == 0 ? buffers.size() : 0);
    EXPECT_TRUE(std::ranges::is_sorted(order));
  });
}

TEST_P(Requests, LetACallbackMakeBlockingCalls) {
  std::latch added(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    std::atomic<bool> ran = false;
    if (world.rank() == 1) added.wait();
    const Request first = world.barrierAsync();
    first.onDone([&](const std::exception_ptr& error) {
      EXPECT_FALSE(error);
      expectAllreduceWorks(world, 100'000);
      std::array value{world.rank()};
      world.send(std::span(value), 1 - world.rank());
      world.receive(std::span(value), 1 - world.rank());
      ran = value[0] == 1 - world.rank();
    });
    if (world.rank() == 0) added.count_down();
    waitUntil([&] { return first.isDone(); });
    EXPECT_TRUE(ran);
  });
}

TEST_P(Requests, GoOnAfterATimedWaitAndOutliveTheirCommunicator) {
  std::latch waited(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    auto values = patternOf<float>(world.rank(), 1000);
    if (world.rank() == 1) waited.wait();
    const Request request = world.allreduceAsync(std::span(values));
    if (world.rank() == 0) {
      EXPECT_FALSE(request.waitFor(20ms));
      waited.count_down();
    }
    leave(world);
    EXPECT_TRUE(request.isDone());
    request.wait();
    EXPECT_EQ(values, sumOfPatterns<float>(2, 1000));
  });
}

// Returns once the request is done, with its callback run by this thread or by the progress thread.
void finish(const Request& request, bool byThisThread) {
  waitUntil([&] { return byThisThread ? request.waitFor(0ms) : request.isDone(); });
}

TEST_P(Callbacks, ThatBlockLetAnotherThreadDriveLaterCallsButNotFinishThem) {
  std::latch added(1);
  std::latch blocked(1);
  std::atomic<bool> hasPeerFinished = false;
  runRanks(2, GetParam(), [&](Communicator& world) {
    if (world.rank() == 1) {
      added.wait();
      world.barrier();
      blocked.wait();
      expectAllreduceWorks(world);
      hasPeerFinished = true;
      return;
    }
    std::latch released(1);
    const Request first = world.barrierAsync();
    first.onDone([&](const std::exception_ptr&) {
      blocked.count_down();
      released.wait();
    });
    added.count_down();
    blocked.wait();
    auto values = patternOf<float>(0, 1001);
    const Request second = world.allreduceAsync(std::span(values));
    waitUntil([&] { return second.waitFor(0ms) || hasPeerFinished; });
    EXPECT_FALSE(first.isDone() || second.isDone());
    released.count_down();
    second.wait();
    EXPECT_TRUE(first.isDone());
  });
}

TEST_P(Callbacks, ThatWaitBeginInCallOrderAndNeverRunAtOnce) {
  for (const bool byThisThread : {false, true}) {
    runRanks(2, GetParam(), [&](Communicator& world) {
      std::latch added(1);
      std::vector<int> order;  // with no lock, so that ThreadSanitizer sees any overlap
      int returned = 0;
      std::vector<Request> requests;
      // The first call cannot end before this rank has added all its callbacks.
      const auto gate = Reduction::custom<int>([&](int a, int b) { return added.wait(), a + b; });
      std::array value{1, 2};
      std::array own{0};
      requests.push_back(world.reduceScatterAsync(std::span(value), std::span(own), gate));
      for (int i = 0; i < 10; ++i) {
        requests.emplace_back(world.barrierAsync()).onDone([&, i](const std::exception_ptr&) {
          order.push_back(i);
          expectAllreduceWorks(world, 10 + 5000 * static_cast<std::size_t>(i));
          ++returned;
        });
      }
      added.count_down();
      for (const Request& request : requests) finish(request, byThisThread);
      EXPECT_THAT(order, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9));
      EXPECT_EQ(returned, 10);
    });
  }
}

TEST_P(Callbacks, MakeTheirCollectivesInOneOrderOnAllRanks) {
  runRanks(2, GetParam(), [&](Communicator& world) {
    Communicator other = world.subgroup(std::array{0, 1});
    for (int round = 0; round < 60; ++round) {
      Communicator& used = round % 2 == 0 ? world : other;
      std::latch added(1);
      const auto gate = Reduction::custom<int>([&](int a, int b) { return added.wait(), a + b; });
      std::array value{1, 2};
      std::array own{0};
      const Request held = world.reduceScatterAsync(std::span(value), std::span(own), gate);
      std::array sums{1, 2, 100, 200};
      const std::array requests{world.barrierAsync(), world.barrierAsync()};
      for (std::size_t i = 0; i < requests.size(); ++i) {
        requests[i].onDone([&, i](const std::exception_ptr&) {
          used.allreduce(std::span(sums).subspan(2 * i, 1));
          used.allreduce(std::span(sums).subspan(2 * i + 1, 1));
        });
      }
      added.count_down();
      for (const Request& request : requests) finish(request, round % 3 == world.rank());
      ASSERT_THAT(sums, ElementsAre(2, 4, 200, 400));
    }
  });
}

TEST_P(Callbacks, MayWaitForALaterCallThatHasCallbacks) {
  std::latch added(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    if (world.rank() == 1) added.wait();
    const std::array requests{world.barrierAsync(), world.barrierAsync(), world.barrierAsync()};
    if (world.rank() == 1) return;
    std::string order;
    requests[0].onDone([&](const std::exception_ptr&) {
      requests[2].wait();
      order += 'a';
    });
    requests[1].onDone([&](const std::exception_ptr&) { order += 'b'; });
    requests[2].onDone([&](const std::exception_ptr&) { order += 'c'; });
    added.count_down();
    requests[1].wait();
    EXPECT_EQ(order, "cab");
  });
}

TEST_P(Callbacks, OfMessagesMayWaitForWhatALaterOneBringsAbout) {
  for (const bool byThisThread : {false, true}) {
    std::latch added(1);
    std::latch waiting(1);
    runRanks(2, GetParam(), [&](Communicator& world) {
      std::array value{7};
      std::array echo{0};
      std::array triggers{0, 0};
      if (world.rank() == 1) {
        added.wait();
        world.send(std::span(value), 0, 1);
        waiting.wait();
        world.send(std::span(value), 0, 2);
        world.receive(std::span(echo), 0);
        return world.send(std::span(echo), 0);
      }
      const Request first = world.receiveAsync(std::span(triggers).first(1), 1, 1);
      const Request second = world.receiveAsync(std::span(triggers).last(1), 1, 2);
      first.onDone([&](const std::exception_ptr&) {
        const Request request = world.receiveAsync(std::span(echo), 1);
        EXPECT_FALSE(request.waitFor(10ms));  // long enough to sleep
        waiting.count_down();
        request.wait();
      });
      second.onDone([&](const std::exception_ptr&) { world.send(std::span(value), 1); });
      added.count_down();
      finish(first, byThisThread);
      EXPECT_EQ(echo, value);
    });
  }
}

TEST_P(Callbacks, AreWaitedForByTheirCommunicatorsDestructor) {
  std::latch added(1);
  std::latch waiting(1);
  std::latch leaving(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    std::array value{world.rank()};
    if (world.rank() == 1) {
      added.wait();
      world.send(std::span(value), 0);
      leaving.wait();
      return world.send(std::span(value), 0);
    }
    std::optional<Communicator> group(std::move(world));
    std::array other{0};
    const Request request = group->receiveAsync(std::span(other), 1);
    request.onDone([&, self = &*group](const std::exception_ptr&) {
      const Request inner = self->receiveAsync(std::span(value), 1);
      waiting.count_down();
      EXPECT_NO_THROW(EXPECT_FALSE(inner.waitFor(20ms)));  // the destructor must not withdraw it
      leaving.count_down();
      inner.wait();
    });
    added.count_down();
    waiting.wait();
    group.reset();
    EXPECT_TRUE(request.isDone());
    EXPECT_EQ(value[0], 1);
  });
}

// The send may end the receive just as the progress thread finds that it has no work left.
TEST(SmallReceives, EndWithoutAWaitWhenASendHasMovedThem) {
  runRanks(1, Placement::kOneHost, [](Communicator& world) {
    const int rounds = WIGWAG_SANITIZED ? 5'000 : static_cast<int>(quickOrFull(20'000, 200'000));
    for (int round = 0; round < rounds; ++round) {
      std::array sent{round};
      std::array got{-1};
      const Request receive = world.receiveAsync(std::span(got), 0);
      for (int turn = 0; turn < round % 200; ++turn) detail::os::cpuRelax();
      const Request send = world.sendAsync(std::span(sent), 0);
      while (!receive.isDone()) std::this_thread::yield();
      ASSERT_EQ(got, sent);
    }
  });
}

TEST_P(Callbacks, MayDestroyTheirCommunicator) {
  std::latch added(1);
  runRanks(2, GetParam(), [&](Communicator& world) {
    Communicator group = world.subgroup(std::array{0, 1});
    if (world.rank() == 1) added.wait();
    const Request first = group.barrierAsync();
    const Request second = group.barrierAsync();
    first.onDone([&](const std::exception_ptr&) {
      leave(group);
      EXPECT_TRUE(second.isDone());
    });
    if (world.rank() == 0) added.count_down();
    finish(first, /*byThisThread=*/false);
    second.wait();
  });
}

}  // namespace
}  // namespace wigwag::test
