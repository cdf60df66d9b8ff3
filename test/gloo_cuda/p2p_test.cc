// Tagged messages on GPU buffers.

#include "gloo_cuda/p2p/p2p.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <future>

#include "communicator/group.h"
#include "core/wait.h"
#include "test/gloo_cuda/rig.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::waitUntil;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using enum CudaP2p::Receive::Waiting;

constexpr detail::gpu::p2p::Sizes kSizes{.leastLarge = 4096, .chunk = 20'480, .staging = 256 << 10};
constexpr std::size_t kSmall = 100;
constexpr std::size_t kLarge = 25'003;  // five chunks of floats

bool stages(const Setting& setting) { return setting.route.starts_with("the direct"); }

ArrayDescriptor everyNth(const Array& array, std::size_t step = 1) {
  const Buffer all = array.view;
  const Dimension some{all.count() / step, static_cast<std::ptrdiff_t>(step * all.elementSize())};
  return {all.data(), all.elementSize(), all.type(), 1, {some}};
}

// One rank's messages in a group of their own.
struct Messages {
  explicit Messages(Rank& ofTest) : r(ofTest) {}

  ~Messages() {
    waitUntil([this] { return !p2p || p2p->pollUntilIdle(); });
    r.world.barrier();
    detail::communicator::Group::of(group).health().markErrorsReported();
  }

  std::future<void> send(const ArrayDescriptor& data, int peer, std::int64_t tag = 0) {
    const auto ended = std::make_shared<std::promise<void>>();
    p2p->send(data, peer, tag, r.stream, [ended](const std::exception_ptr& error) {
      error ? ended->set_exception(error) : ended->set_value();
    });
    return ended->get_future();
  }

  std::shared_ptr<CudaP2p::Receive> receive(const ArrayDescriptor& data, int peer,
                                            std::int64_t tag = 0,
                                            CudaP2p::Receive::Waiting waiting = kInStream) {
    auto posted = p2p->receive(data, peer, tag);
    posted->relyOn({});
    posted->enqueue(r.stream, waiting, nullptr);
    return posted;
  }

  // Each rank's pattern goes to the next rank.
  void expectRing(std::size_t count, CudaP2p::Receive::Waiting waiting = kInStream) {
    const Array input = r.put(times(patternOf<float>(r.rank, count), ++rings));
    const Array output = r.put(vectorOf<float>(count));
    std::future<void> sent = send(everyNth(input), next);
    receive(everyNth(output), previous, 0, waiting);
    EXPECT_TRUE(areEqual(r.get<float>(output), times(patternOf<float>(previous, count), rings)))
        << count << " elements";
    sent.get();
    r.world.barrier();
  }

  // Ranks on one GPU learn of each other, allocate, map and say so. Simulated ranks are threads,
  // which put the mapping off while any of them waits. So each gets a call by itself for that.
  void warmUp() {
    if (!stages(r.setting)) return;
    expectRing(kLarge);
    expectRing(kLarge);
    const Array data = r.put(vectorOf<float>(kSmall));
    for (int rank = 0; rank < r.size; ++rank) {
      if (rank == r.rank) {
        send(everyNth(data), rank).get();
        receive(everyNth(data), rank);
        r.rig.synchronize(r.stream);
      }
      r.world.barrier();
    }
    expectRing(kLarge);
  }

  Rank& r;
  const int next = (r.rank + 1) % r.size;
  const int previous = (r.rank + r.size - 1) % r.size;
  Communicator group = *r.world.split(0);
  const CudaFailureDomain domain;
  std::size_t pinnedBytes = 0;
  int rings = 0;
  std::unique_ptr<CudaP2p> p2p = detail::gpu::p2p::makeP2p(
      group, r.rig.makeDevice(), domain,
      [this](std::size_t bytes) {
        pinnedBytes += bytes;
        return r.rig.allocatePinned(bytes);
      },
      kSizes);
};

// On either route, where there are two. Threads that share a queue would wait for each other.
void runOnBothRoutes(const Setting& setting, const std::function<void(Rank&, Messages&)>& body) {
  if (!setting.isProcesses) GTEST_SKIP() << "needs processes";
  runOn(setting, [&](Rank& r) {
    for (int warm = 0; warm <= (stages(setting) ? 1 : 0); ++warm) {
      SCOPED_TRACE(warm != 0 ? "on the GPU" : "through the host");
      Messages messages(r);
      if (warm != 0) messages.warmUp();
      body(r, messages);
    }
  });
}

TEST_P(Promises, DeliverTaggedMessagesOfAnySize) {
  runOnBothRoutes(GetParam(), [](Rank& /*r*/, Messages& messages) {
    for (const std::size_t count : {0, 1, 1023, 1024, 5120, 10'240, 10'241, 65'536, 65'537}) {
      for (const auto waiting : {kInStream, kInKernel}) messages.expectRing(count, waiting);
    }
  });
}

TEST_P(Promises, DeliverTaggedMessagesBetweenStridedArrays) {
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    for (const std::size_t count : {kLarge, kSmall}) {
      const Array input = r.put(patternOf<float>(r.rank, 2 * count));
      const Array output = r.put(vectorOf<float>(3 * count));
      messages.send(everyNth(input, 2), messages.next);
      messages.receive(everyNth(output, 3), messages.previous);
      const std::vector<float> sent = patternOf<float>(messages.previous, 2 * count);
      std::vector<float> expected(3 * count);
      for (std::size_t i = 0; i < count; ++i) expected[3 * i] = sent[2 * i];
      EXPECT_TRUE(areEqual(r.get<float>(output), expected));
    }
  });
}

TEST_P(Promises, PinOnlyARingForALargeMessageOnOneGpu) {
  if (!GetParam().isProcesses) GTEST_SKIP() << "needs processes";
  runOn(GetParam(), [](Rank& r) {
    Messages messages(r);
    messages.warmUp();
    for (int i = 0; i < 4; ++i) {  // more than the staging memory holds at once
      messages.pinnedBytes = 0;
      messages.expectRing(kLarge);
      const std::size_t payload = stages(r.setting) ? 0 : kLarge * sizeof(float);
      const std::size_t flags = sizeof(std::uint64_t) + sizeof(detail::gpu::protocol::ReceiveFlags);
      EXPECT_EQ(messages.pinnedBytes, payload + 2 * kSizes.chunk + flags);
    }
  });
}

// They are more than the staging memory holds, and no receive is posted until all have been sent.
TEST_P(Promises, MatchTaggedMessagesInAnyOrderAndFromAnySource) {
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    constexpr int kTags = 4;
    const auto valuesOf = [](int rank, int tag, int turn) {
      return times(patternOf<float>(rank, turn == 1 ? kSmall : kLarge), 1 + tag + kTags * turn);
    };
    for (int i = 0; i < 3 * kTags; ++i) {
      const Array input = r.put(valuesOf(r.rank, i % kTags, i / kTags));
      messages.send(everyNth(input), messages.next, i % kTags);
      r.rig.synchronize(r.stream);
    }
    r.world.barrier();
    for (int i = 0; i < 3 * kTags; ++i) {
      const int tag = kTags - 1 - i / 3;
      const std::vector<float> expected = valuesOf(messages.previous, tag, i % 3);
      const Array output = r.put(vectorOf<float>(expected.size()));
      const auto receive = messages.receive(everyNth(output), kAnySource, tag);
      EXPECT_TRUE(areEqual(r.get<float>(output), expected)) << "tag " << tag;
      EXPECT_EQ(receive->match().received().source, messages.previous);
    }
  });
}

TEST_P(Promises, LetATaggedSendOvertakeAHeldOneOnlyWithAnotherTag) {
  if (GetParam().isSerialised) GTEST_SKIP() << "needs a queue for each stream";
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    const auto valuesOf = [](int order) { return times(patternOf<float>(0, kLarge), order); };
    const std::array data{r.put(valuesOf(1)), r.put(valuesOf(2)), r.put(valuesOf(3))};
    const cudaStream_t other = r.rig.newStream();
    std::shared_ptr<void> held = r.rank == 0 ? r.rig.block(other) : nullptr;
    if (r.rank == 0) {
      messages.p2p->send(everyNth(data[0]), 1, /*tag=*/0, other, {});
      messages.send(everyNth(data[1]), 1, /*tag=*/0);
      messages.send(everyNth(data[2]), 1, /*tag=*/1).get();
      held = nullptr;
      r.rig.synchronize(other);
    }
    for (const auto& [tag, order] : {std::pair{1, 3}, {0, 1}, {0, 2}}) {
      if (r.rank != 1) break;
      messages.receive(everyNth(data[0]), 0, tag);
      EXPECT_TRUE(areEqual(r.get<float>(data[0]), valuesOf(order)));
    }
  });
}

TEST_P(Promises, EndATaggedSendThatIsDroppedAfterAFailure) {
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    if (r.rank != 0) return;
    const Array data = r.put(patternOf<float>(r.rank, kLarge));
    std::future<void> sent = messages.send(everyNth(data), 1);
    messages.group.abort("a test");
    messages.p2p.reset();
    EXPECT_THROW(sent.get(), Error);
    EXPECT_EQ(messages.domain.failedEpochs(), 1U);
    r.rig.synchronize(r.stream);
  });
}

TEST_P(Promises, FailATaggedMessageThatDoesNotFit) {
  struct Case {
    std::size_t sent, expected;
    const char* error;
  };
  for (const auto [sent, expected, error] :
       {Case{kLarge, kLarge + 1,
             "sent 25003 float32 with tag 7, but the receive on rank 0 expects"},
        Case{kLarge, kSmall, "sent a large GPU message with tag 7"},
        Case{kSmall, kLarge, "sent 100 float32 with tag 7"}}) {
    runOnBothRoutes(GetParam(), [=](Rank& r, Messages& messages) {
      const Array data = r.put(patternOf<float>(r.rank, r.rank == 0 ? expected : sent));
      const Array hasFailed = r.put(std::vector<std::uint64_t>{0});
      if (r.rank == 1) messages.send(everyNth(data), 0, 7).wait();
      if (r.rank != 0) return;
      const auto receive = messages.p2p->receive(everyNth(data), 1, 7);
      receive->relyOn({});
      receive->enqueue(r.stream, kInStream, static_cast<std::uint64_t*>(hasFailed.view.data()));
      EXPECT_TRUE(std::ranges::all_of(r.get<float>(data), [](float x) { return std::isnan(x); }));
      EXPECT_EQ(r.get<std::uint64_t>(hasFailed)[0], 1U);
      EXPECT_EQ(messages.domain.failedEpochs(), 1U);
      EXPECT_THAT(errorOf<MismatchError>([&] { std::rethrow_exception(receive->error()); }),
                  HasSubstr(error));
    });
  }
}

// On the GPU the message is whole before it is matched, and its memory must outlast the failure.
TEST_P(Promises, GiveAMatchedMessageWholeOrFailItWhenItsSenderAborts) {
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    const bool isStaged = messages.rings > 0;
    Messages other(r);
    other.warmUp();
    const Array data = r.put(patternOf<float>(r.rank, kLarge));
    std::future<void> sent;
    std::shared_ptr<CudaP2p::Receive> receive;
    if (r.rank == 0) sent = messages.send(everyNth(data), 1);
    if (r.rank == 1) receive = messages.p2p->receive(everyNth(data), 0, 0);
    waitUntil([&] { return !receive || receive->isMatched(); });
    r.world.barrier();
    if (r.rank == 0) {
      messages.group.abort("a test");
      EXPECT_THROW(sent.get(), AbortError);
    }
    other.expectRing(kLarge);
    if (r.rank != 1) return;
    receive->relyOn({});
    receive->enqueue(r.stream, kInStream, nullptr);
    const std::vector<float> received = r.get<float>(data);
    EXPECT_EQ(areEqual(received, patternOf<float>(0, kLarge)), isStaged);
    EXPECT_EQ(std::isnan(received.back()), !isStaged);
    EXPECT_EQ(messages.domain.failedEpochs(), isStaged ? 0U : 1U);
  });
}

TEST_P(Promises, WithholdATaggedMessageThatFollowsAFailure) {
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    const Array data = r.put(std::vector<int>(kLarge, 5));
    if (r.rank == 0) {
      messages.domain.fail(0, std::make_exception_ptr(PeerError("rank 9 died")));
      EXPECT_THROW(messages.send(everyNth(data), 1).get(), AbortError);
    }
    if (r.rank != 1) return;
    EXPECT_THAT(errorOf<AbortError>([&] {
                  const auto receive = messages.receive(everyNth(data), 0);
                  EXPECT_THAT(r.get<int>(data), Each(0));
                  std::rethrow_exception(receive->error());
                }),
                HasSubstr("came after a failed call"));
  });
}

TEST_P(Promises, NameTheRankThatHasNotReceivedATaggedMessage) {
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    if (r.rank != 0) return;
    messages.group.setTimeout(50ms);
    const Array data = r.put(vectorOf<float>(kLarge));
    EXPECT_THAT(errorOf<TimeoutError>([&] { messages.send(everyNth(data), 1, 7).get(); }),
                AllOf(HasSubstr("send on rank 0"), HasSubstr("rank 1"),
                      HasSubstr("not received the message with tag 7")));
  });
}

TEST_P(Promises, TimeAMatchedTaggedSendOnlyOnceItIsWaitedFor) {
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    const Array data = r.put(patternOf<float>(r.rank, kLarge));
    const auto receive = r.rank == 1 ? messages.p2p->receive(everyNth(data), 0, 7) : nullptr;
    std::future<void> sent;
    if (r.rank == 0) sent = messages.send(everyNth(data), 1, 7);
    waitUntil([&] { return !receive || receive->isMatched(); });
    r.world.barrier();
    if (r.rank != 0) return;
    messages.group.setTimeout(50ms);
    EXPECT_EQ(sent.wait_for(100ms), std::future_status::timeout);
    waitUntil([&] { return messages.p2p->pollUntilIdle(); });
    EXPECT_THAT(errorOf<TimeoutError>([&] { sent.get(); }), HasSubstr("message with tag 7"));
  });
}

TEST_P(Promises, StayBusyWithTaggedMessagesOnAHeldStreamUntilTheGroupFails) {
  if (GetParam().isSerialised) GTEST_SKIP() << "a launch may block here";
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    const Array data = r.put(patternOf<float>(r.rank, kLarge));
    if (r.rank == 0) messages.send(everyNth(data), 1).wait();
    if (r.rank != 1) return;
    std::shared_ptr<void> held = r.rig.block(r.stream);
    const auto receive = messages.receive(everyNth(data), 0);
    EXPECT_FALSE(messages.p2p->isIdle());
    std::future<void> sent = messages.send(everyNth(data), 0);
    receive->match().wait();
    EXPECT_FALSE(messages.p2p->isIdle());
    messages.group.abort("a test");
    waitUntil([&] { return messages.p2p->isIdle(); });
    EXPECT_THROW(sent.get(), AbortError);
    held = nullptr;
    r.rig.synchronize(r.stream);
  });
}

TEST_P(Promises, ReleaseTheStreamOfATaggedReceiveThatIsWithdrawn) {
  if (GetParam().isSerialised) GTEST_SKIP() << "a launch may block here";
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    const Array large = r.put(std::vector<int>(kLarge, 5));
    const Array small = r.put(std::vector<int>(kSmall, 5));
    messages.receive(everyNth(large), messages.previous, 1);
    const auto receive = messages.receive(everyNth(small), messages.previous, 2, kInKernel);
    messages.p2p.reset();
    EXPECT_THAT(r.get<int>(large), Each(0));
    EXPECT_THAT(r.get<int>(small), Each(0));
    EXPECT_THAT(errorOf<Error>([&] { receive->match().wait(); }), HasSubstr("withdrawn"));
  });
}

TEST_P(Promises, RefuseABadTaggedMessageAndStayUsable) {
  runOnBothRoutes(GetParam(), [](Rank& r, Messages& messages) {
    const Array data = r.put(vectorOf<float>(kSmall));
    std::vector<float> pageable(kSmall);
    const ArrayDescriptor onHost = everyNth({nullptr, std::span(pageable)});
    EXPECT_THROW(messages.send(everyNth(data), r.size), ArgumentError);
    EXPECT_THROW(messages.receive(everyNth(data), r.size), ArgumentError);
    EXPECT_THROW(messages.send(onHost, 0), ArgumentError);
    EXPECT_THROW(messages.receive(onHost, 0), ArgumentError);
    r.rig.capture(r.stream, [&] { EXPECT_THROW(messages.send(everyNth(data), 0), ArgumentError); });
    messages.expectRing(kSmall);
  });
}

}  // namespace
}  // namespace wigwag::test
