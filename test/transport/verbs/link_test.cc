// The RDMA link: the contract of all links, and what it promises of memory that it does not copy.

#include <gmock/gmock.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "core/os/socket.h"
#include "test/support/test_clock.h"
#include "test/transport/verbs/fabric.h"

namespace wigwag::detail::verbs {
namespace {

using namespace transport;

using test::DeviceChoice;
using test::fabric;
using test::railsBetween;
using test::RdmaPair;
using testing::HasSubstr;

constexpr std::size_t kLarge = (std::size_t{600} << 10) + 3;

std::vector<LinkKind> kinds() {
  std::vector<LinkKind> all = {
      {"OneRail", [] { return RdmaPair(fabric().joined).links; }},
      {"Resumed", [] { return RdmaPair(fabric().joined, true, true).links; }}};
  if (!fabric().rails[0].empty()) {
    all.push_back({"TwoRails", [] { return RdmaPair(fabric().rails, false).links; }});
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(, Links, testing::ValuesIn(kinds()), nameOfKind);

class DirectWrites : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const DeviceChoice& devices = GetParam() == "OneRail" ? fabric().joined : fabric().rails;
    if (GetParam() != "OneRail" && devices[0].empty()) GTEST_SKIP() << "there is no second rail";
    pair_.emplace(devices, false);
    a_ = pair_->links.a.get();
    b_ = pair_->links.b.get();
    registrations_ = {pair_->registerWith(0, source_), pair_->registerWith(1, target_)};
  }

  std::size_t offerSource() { return a_->send(std::array{Bytes(source_)}); }

  void offerAndAwaitQuestion() {
    ASSERT_EQ(offerSource(), 0);
    pollUntilTrue([&] {
      const bool isAsked = !b_->armForSleep(false);
      b_->disarm();
      return isAsked;
    });
  }

  // Leaves the source offered and the target accepted, with nothing written yet.
  void offerAndAccept() {
    offerAndAwaitQuestion();
    ASSERT_EQ(b_->receive(target_), 0);
    pair_->awaitConnects(1);
    ASSERT_EQ(b_->receive(target_), 0);
  }

  // The receiver makes no call between accepting and the comparison, so it cannot have copied.
  void expectDirectTransfer() {
    // An offer that crosses a revocation goes through the ring, so first clear each rail of notes.
    for (int rail = 0; rail < 2; ++rail) {
      sendAll(*b_, Data(1));
      receiveAll(*a_, 1);
    }
    std::ranges::fill(target_, std::byte{0});
    offerAndAccept();
    sendAll(*a_, source_);
    EXPECT_TRUE(same(target_, source_));
    pollUntilTrue([&] { return b_->receive(target_) == kLarge; });
  }

  void expectToArrive(const Data& sent, const Data& expected) {
    const std::jthread sender([&] { sendAll(*a_, sent); });
    EXPECT_TRUE(same(receiveAll(*b_, expected.size()), expected));
  }

  Data source_ = patternOf(1, kLarge);
  Data target_ = Data(kLarge);
  std::optional<RdmaPair> pair_;
  Link* a_ = nullptr;
  Link* b_ = nullptr;
  std::array<std::shared_ptr<void>, 2> registrations_;
};

const auto kRailCounts = testing::Values("OneRail", "TwoRails");
const auto kOwnName = [](const auto& info) { return info.param; };
INSTANTIATE_TEST_SUITE_P(, DirectWrites, kRailCounts, kOwnName);

TEST_P(DirectWrites, GoFromRegisteredMemoryToRegisteredMemory) {
  expectDirectTransfer();
  expectDirectTransfer();
}

TEST_P(DirectWrites, KeepTheirPlaceAmongBuffersOfEverySize) {
  const Data fromA = patternOf(2, 5'000'001);
  const Data fromB = patternOf(3, fromA.size());
  const std::array held{pair_->registerWith(0, fromA), pair_->registerWith(1, fromB)};
  const std::jthread other([&] { EXPECT_TRUE(same(exchange(*b_, fromB, 5), fromA)); });
  EXPECT_TRUE(same(exchange(*a_, fromA, 6), fromB));
}

TEST_P(DirectWrites, FillTargetsThatAreCutDifferently) {
  const std::jthread sender([&] { sendAll(*a_, source_); });
  for (std::span rest(target_); !rest.empty();) {
    pollUntilTrue([&] {
      const std::size_t got = b_->receive(rest.first(std::min<std::size_t>(rest.size(), 200'001)));
      rest = rest.subspan(got);
      return got > 0;
    });
  }
  EXPECT_TRUE(same(target_, source_));
}

TEST_P(DirectWrites, LeaveAReleasedTargetAloneAndGoOn) {
  for (int round = 0; round < 2; ++round) {
    std::ranges::fill(target_, std::byte{0});
    offerAndAccept();
    // The second time the write may be under way.
    if (round == 1) offerSource();
    b_->releaseTarget();
    target_.assign(kLarge, std::byte{7});
    if (round == 0 || offerSource() == 0) sendAll(*a_, source_);
    Data expected(kLarge);
    expected.push_back(std::byte{9});
    expectToArrive({std::byte{9}}, expected);
    EXPECT_TRUE(same(target_, Data(kLarge, std::byte{7})));
    expectDirectTransfer();
  }
}

// The sender may have to wait until they are read before it sends any more.
TEST_P(DirectWrites, ToAReleasedTargetAreReadWithNothingAfterThem) {
  offerAndAccept();
  b_->releaseTarget();
  sendAll(*a_, source_);
  EXPECT_TRUE(same(receiveAll(*b_, kLarge), Data(kLarge)));
}

TEST_P(DirectWrites, NeverReadAReleasedSource) {
  for (const bool receiverReleasesToo : {false, true}) {
    offerAndAccept();
    a_->releaseSource();
    if (receiverReleasesToo) b_->releaseTarget();
    const Data copy = source_;
    std::ranges::reverse(source_);
    expectToArrive(copy, copy);
    expectDirectTransfer();
  }
}

TEST_P(DirectWrites, EndWhenThePeerIsLost) {
  offerAndAccept();
  auto wanted = b_->armForSleep(false);
  ASSERT_TRUE(wanted);
  (*pair_->meshes[0])->shutDown(deadlineAfter(kTestTimeout));
  EXPECT_TRUE(os::pollUntil({&*wanted, 1}, deadlineAfter(kTestTimeout)));
  b_->disarm();
  // What woke it may have been the completion of its own acceptance.
  EXPECT_THROW(pollUntilTrue([&] { return b_->receive(target_) > 0; }), LinkClosed);
}

TEST(RdmaLink, TakesSmallMessagesAheadOfItsReaderAndThenPushesBack) {
  const RdmaPair pair(fabric().joined);
  const Data data = patternOf(4, 24 * 1000);
  const auto message = [&](std::size_t number) { return Bytes(data).subspan(number * 24, 24); };
  for (std::size_t number = 0; number < 256; ++number) sendAll(*pair.links.a, message(number));
  EXPECT_EQ(pair.links.a->send(std::array{message(256)}), 0);
  const std::jthread reader([&] { EXPECT_EQ(receiveAll(*pair.links.b, data.size()), data); });
  for (std::size_t number = 256; number < 1000; ++number) sendAll(*pair.links.a, message(number));
}

// A registration that outlived its transfer would still point to the old pages.
TEST(RdmaLink, SendsWhatIsNowAtAnAddressEvenIfThatIsReadOnly) {
  const RdmaPair pair(fabric().joined);
  void* place = nullptr;
  for (int round = 0; round < 4; ++round) {
    const Data data = patternOf(round, kLarge);
    place = mmap(place, kLarge, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | (round > 0 ? MAP_FIXED : 0), -1, 0);
    std::memcpy(place, data.data(), kLarge);
    mprotect(place, kLarge, PROT_READ);
    const Bytes bytes(static_cast<std::byte*>(place), kLarge);
    const auto registration = round == 2 ? pair.registerWith(0, bytes) : nullptr;
    ASSERT_EQ(pair.links.a->send(std::array{bytes}), 0) << "it was copied";
    const std::jthread sender([&] { sendAll(*pair.links.a, bytes); });
    EXPECT_TRUE(same(receiveAll(*pair.links.b, kLarge), data));
  }
  munmap(place, kLarge);
}

TEST(RdmaLink, SharesTheLoadBetweenTwoRails) {
  const std::string names = fabric().rails[0];
  if (names.empty()) GTEST_SKIP() << "there is no second rail";
  const RdmaPair pair(fabric().rails);
  const auto traffic = [&] {
    return std::array{static_cast<double>(fabric().trafficOf(names.substr(0, names.find(',')))),
                      static_cast<double>(fabric().trafficOf(names.substr(names.find(',') + 1)))};
  };
  // Too short to be pinned on two rails, and then long enough.
  for (const std::size_t bytes : {std::size_t{1'000'000}, std::size_t{4} << 20}) {
    const Data data = patternOf(5, bytes);
    const auto before = traffic();
    const std::jthread sender([&] { sendAll(*pair.links.a, data); });
    EXPECT_TRUE(same(receiveAll(*pair.links.b, bytes), data));
    const auto after = traffic();
    EXPECT_NEAR((after[0] - before[0]) / (after[1] - before[1]), 1, 0.5) << bytes;
  }
}

// What only the model can stage.

class ModelWrites : public DirectWrites {
 protected:
  void TearDown() override {
    model_.holdWrites(false);
    model_.holdAcknowledgements(false);
    model_.cutCables(false);
    model_.holdConnects(false);
    failConnects(0);
    registrations_ = {};
    pair_.reset();
    Clock::replace(nullptr);
    EXPECT_EQ(model_.openHandles(), 0);
  }

  void failConnects(int count) const {
    for (const char* device : {"roce0", "roce0b"}) model_.failConnects(device, count);
  }

  void awaitIdleNetwork() const {
    pollUntilTrue([&] { return model_.isIdle(); });
  }

  // Returns when the sender has had the answer, and has posted its writes.
  void awaitAnswer() {
    awaitIdleNetwork();
    model_.holdWrites(true);
    model_.watch(source_.data(), kLarge);
    ASSERT_EQ(offerSource(), 0);
    pair_->awaitConnects(0);
    ASSERT_EQ(offerSource(), 0);
  }

  test::Model& model_ = *fabric().model;
};

INSTANTIATE_TEST_SUITE_P(, ModelWrites, kRailCounts, kOwnName);

TEST_P(ModelWrites, HoldTheirSourceUntilTheDeviceHasFinished) {
  for (const bool isAccepted : {true, false}) {
    const Data copy = source_;
    Data got;
    if (isAccepted) {
      offerAndAccept();
    } else {
      offerSource();
      awaitIdleNetwork();
      b_->peek(1);
    }
    awaitAnswer();
    // The writes go on only once `releaseSource` has been waiting for them.
    const std::jthread resume([&, before = model_.completionPolls()] {
      pollUntilTrue([&] { return model_.completionPolls() > before + 20; });
      model_.holdWrites(false);
    });
    a_->releaseSource();
    const std::size_t read = model_.bytesReadFromWatched();
    std::ranges::reverse(source_);
    expectToArrive(copy, copy);
    EXPECT_EQ(model_.bytesReadFromWatched(), read);
  }
}

TEST_P(ModelWrites, ThatAreUnderWayMissAReleasedTarget) {
  offerAndAccept();
  awaitAnswer();
  model_.watch(target_.data(), kLarge);
  b_->releaseTarget();
  model_.holdWrites(false);
  sendAll(*a_, source_);
  EXPECT_EQ(model_.bytesWrittenToWatched(), 0);
}

TEST_P(ModelWrites, ThatWereRevokedMayTimeOutWhileTheirSenderIsAway) {
  offerAndAccept();
  awaitAnswer();
  b_->releaseTarget();
  model_.holdWrites(false);
  awaitIdleNetwork();  // the model has given the writes up
  sendAll(*a_, source_);
  Data expected(kLarge);
  expected.push_back(std::byte{9});
  expectToArrive({std::byte{9}}, expected);
}

TEST_P(ModelWrites, CountAsSentIfThePeerReadsThemAndLeavesBeforeTheAcknowledgement) {
  offerAndAccept();
  model_.holdAcknowledgements(true);
  pollUntilTrue([&] { return offerSource() == 0 && b_->receive(target_) == kLarge; });
  b_->close(Deadline());
  pollUntilTrue([&] {
    EXPECT_TRUE(a_->peek(1).empty());
    const bool canSend = !a_->armForSleep(true);
    a_->disarm();
    return canSend;
  });
  EXPECT_TRUE(a_->peek(1).empty());
  EXPECT_EQ(offerSource(), kLarge);
  EXPECT_THROW(a_->peek(1), LinkClosed);
}

TEST_P(ModelWrites, GoThroughTheRingIfTheReceiverCannotConnect) {
  failConnects(100);
  for (int round = 0; round < 2; ++round) {
    const std::jthread sender([&] { sendAll(*a_, source_); });
    EXPECT_TRUE(same(receiveAll(*b_, kLarge), source_));
  }
  EXPECT_EQ(pair_->providerOf(1).registry()->bytesNotCopied(), 0);
}

TEST_P(ModelWrites, GoThroughTheRingIfTheSenderCannotConnect) {
  offerAndAccept();
  failConnects(100);
  for (int round = 0; round < 2; ++round) {
    std::ranges::reverse(target_);
    const std::jthread sender([&] { sendAll(*a_, source_); });
    std::size_t got = 0;
    pollUntilTrue([&] { return (got += b_->receive(std::span(target_).subspan(got))) == kLarge; });
    EXPECT_TRUE(same(target_, source_));
  }
  EXPECT_EQ(pair_->providerOf(1).registry()->bytesNotCopied(), 0);
}

TEST_P(ModelWrites, BlockNeitherSideWhileTheyConnectAndThenWakeIt) {
  const auto expectWakeUp = [&](Link& link) {
    awaitIdleNetwork();
    auto wanted = link.armForSleep(/*forRoom=*/&link == a_);
    ASSERT_TRUE(wanted);
    EXPECT_EQ(poll(&*wanted, 1, 0), 0);
    model_.holdConnects(false);
    EXPECT_TRUE(os::pollUntil({&*wanted, 1}, deadlineAfter(kTestTimeout)));
    link.disarm();
  };
  model_.holdConnects(true);
  offerAndAwaitQuestion();
  EXPECT_EQ(b_->receive(target_), 0);
  expectWakeUp(*b_);
  EXPECT_EQ(b_->receive(target_), 0);
  model_.holdConnects(true);
  expectWakeUp(*a_);
  sendAll(*a_, source_);
  EXPECT_TRUE(same(target_, source_));
}

TEST_P(ModelWrites, GiveUpTheirSourceWhileTheyConnect) {
  offerAndAccept();
  awaitIdleNetwork();
  model_.holdConnects(true);
  offerSource();
  a_->releaseSource();
  model_.holdConnects(false);
  const Data copy = source_;
  std::ranges::reverse(source_);
  expectToArrive(copy, copy);
  expectDirectTransfer();
}

TEST_P(ModelWrites, ThatAreNeverAcknowledgedGiveUpTheirSourceByBreakingTheLink) {
  test::useTestClock();
  offerAndAccept();
  awaitAnswer();
  const std::jthread clock([&, before = model_.completionPolls()] {
    pollUntilTrue([&] { return model_.completionPolls() > before + 20; });
    test::advanceClock(timing::kRdmaDrainTimeout);
  });
  a_->releaseSource();
  model_.holdWrites(false);
  awaitIdleNetwork();
  EXPECT_EQ(model_.bytesReadFromWatched(), 0);
  EXPECT_THAT([&] { offerSource(); },
              testing::ThrowsMessage<LinkClosed>(HasSubstr("not acknowledged in time")));
}

TEST_P(ModelWrites, FailWithTheDevicesReasonWhenTheCableIsCut) {
  model_.cutCables(true);
  EXPECT_THAT([&] { sendAll(*a_, source_); },
              testing::ThrowsMessage<LinkClosed>(HasSubstr("retry counter exceeded")));
}

TEST(ModelRails, UseTheActivePortAndEachSidesOwnRoutableAddress) {
  EXPECT_EQ(railsBetween({"roce0", "roce0b"}),
            "roce0:2 RoCE v2 10.0.0.1 (GID 3) to roce0b:2 RoCE v2 10.0.0.2 (GID 7), MTU 1024");
  EXPECT_THAT(railsBetween({"ib0,iwarp0", "roce0,ib0"}), testing::StartsWith("ib0:1 InfiniBand"));
}

TEST(ModelRails, AreListedWithTheirAddressOrWhyTheyAreNotUsed) {
  EXPECT_THAT(VerbsProvider({}).describeHost().lines,
              testing::IsSupersetOf({"roce0:2: RoCE v2 10.0.0.1 (GID 3), MTU 4096, 100 Gb/s",
                                     "roce0:1: not used, as it is not active",
                                     "iwarp0:1: not used, as it is neither InfiniBand nor RoCE"}));
}

TEST(ModelRails, TellSpeedsOverNdr) {
  fabric().model->showRareDevices(true);
  EXPECT_THAT(VerbsProvider({}).describeHost().lines,
              testing::Contains(testing::ContainsRegex("xdr0:2: .* 800 Gb/s")));
  fabric().model->showRareDevices(false);
}

TEST(ModelRails, AreNotUsedWhereEncryptionIsWanted) {
  Options options;
  options.tlsCertificate = "rank.pem";
  EXPECT_THAT([&] { VerbsProvider(options).openDevices(); },
              testing::ThrowsMessage<SetupError>(HasSubstr("TLS")));
}

TEST(ModelRails, AreTheFastestThatWork) {
  using testing::Not;
  EXPECT_THAT(railsBetween({"roce0,slow0", "roce0,slow0"}), Not(HasSubstr("slow0")));
  EXPECT_THAT(railsBetween({"roce0,slow0", "roce1,slow0"}), Not(HasSubstr("roce")));
  EXPECT_THAT(railsBetween({"", ""}), testing::ContainsRegex("ib0.*roce0.*roce1.*roce0b"));
}

}  // namespace
}  // namespace wigwag::detail::verbs
