#include "test/transport/faulty_provider.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "communicator/group.h"
#include "communicator/setup/store_setup.h"
#include "transport/gather_cursor.h"

namespace wigwag::test {
namespace {

using namespace detail;
using transport::Bytes;

class FaultyLink final : public transport::Link {
 public:
  FaultyLink(std::unique_ptr<Link> real, LinkFaults& faults)
      : real_(std::move(real)), faults_(faults) {}

  std::size_t send(std::span<const Bytes> buffers) override {
    if (!canMove()) return 0;
    isDropping_ = isDropping_ || strikes(sent_ >= faults_.dropAt);
    if (isDropping_) return transport::GatherCursor(buffers).size();
    std::uint64_t nextFault = faults_.stallAt;
    for (const std::uint64_t at : {faults_.resetAt.load(), faults_.dropAt.load()}) {
      if (faults_.times > 0 && at > sent_) nextFault = std::min(nextFault, at);
    }
    if (!flipAt_ && !real_->leastZeroCopyBytes() &&
        strikes(faults_.flipAt - sent_ < transport::GatherCursor(buffers).size()))
      flipAt_ = faults_.flipAt;
    const std::uint64_t flipAt = flipAt_.value_or(LinkFaults::kNever);
    std::uint64_t position = sent_;
    std::vector<Bytes> offered;
    transport::GatherCursor(buffers).visitFront(shortened(nextFault - sent_), [&](Bytes span) {
      const std::uint64_t offset = flipAt - std::exchange(position, position + span.size());
      if (offset >= span.size()) return offered.push_back(span);
      flipped_ = span[offset] ^ std::byte{1};
      offered.insert(offered.end(), {span.first(offset), {&flipped_, 1}, span.subspan(offset + 1)});
    });
    const std::size_t taken = real_->send(offered);
    sent_ += taken;
    return taken;
  }

  Bytes peek(std::size_t wanted) override {
    const Bytes view = canMove() ? real_->peek(wanted) : Bytes();
    return view.first(shortened(view.size()));
  }

  std::size_t receive(std::span<std::byte> target) override {
    return canMove() ? real_->receive(target.first(shortened(target.size()))) : 0;
  }

  std::optional<pollfd> armForSleep(bool forRoom) override {
    const std::optional<pollfd> real = real_->armForSleep(forRoom);
    if (isReset_ || (faults_.times > 0 && sent_ >= faults_.resetAt)) return std::nullopt;
    return sent_ >= faults_.stallAt ? pollfd{faults_.resumedDescriptor(), POLLIN, 0} : real;
  }

  void beginFlush() noexcept override { real_->beginFlush(); }
  bool isFlushed() noexcept override { return real_->isFlushed(); }
  void notePeerDied() noexcept override { real_->notePeerDied(); }
  std::size_t maxFrameBytes() const noexcept override { return real_->maxFrameBytes(); }
  void consume(std::size_t bytes) override { real_->consume(bytes); }
  void releaseSource() noexcept override { real_->releaseSource(); }
  void releaseTarget() noexcept override { real_->releaseTarget(); }
  std::optional<std::size_t> leastZeroCopyBytes() const noexcept override {
    return real_->leastZeroCopyBytes();
  }
  bool canBreak() const noexcept override { return faults_.areResumed && real_->canBreak(); }
  void checkPaths() override {
    if (isDropping_) throw transport::LinkClosed("the test drops all that is sent");
    real_->checkPaths();
  }
  std::vector<std::string> paths() const override { return real_->paths(); }
  void disarm() noexcept override { real_->disarm(); }
  void close(Deadline deadline) noexcept override { real_->close(deadline); }

 private:
  bool strikes(bool isDue) { return isDue && faults_.times > 0 && faults_.times-- > 0; }

  bool canMove() {
    isReset_ = isReset_ || strikes(sent_ >= faults_.resetAt);
    if (isReset_) {
      real_->close(Clock::now());
      throw transport::LinkClosed("a reset on the test's own path");
    }
    if (sent_ < faults_.stallAt) return true;
    faults_.hasStalled = true;
    return false;
  }

  std::size_t shortened(std::uint64_t bytes) {
    const std::uint64_t most = faults_.mostBytesPerCall;
    return most == LinkFaults::kNever ? bytes : std::min(bytes, 1 + random_() % most);
  }

  const std::unique_ptr<Link> real_;
  LinkFaults& faults_;
  std::uint64_t sent_ = 0;
  bool isReset_ = false;
  bool isDropping_ = false;
  std::optional<std::uint64_t> flipAt_;
  std::byte flipped_{};
  std::minstd_rand random_;
};

class CountedHandle final : public transport::MemoryHandle {
 public:
  CountedHandle(std::unique_ptr<MemoryHandle> real, std::atomic<int>& count)
      : real_(std::move(real)), count_(count) {
    ++count_;
  }
  ~CountedHandle() override { --count_; }

 private:
  const std::unique_ptr<MemoryHandle> real_;
  std::atomic<int>& count_;
};

class FaultyProvider final : public transport::Provider {
 public:
  FaultyProvider(std::unique_ptr<Provider> real, LinkFaults& faults)
      : real_(std::move(real)), name_("faulty " + std::string(real_->name())), faults_(faults) {}

  std::string_view name() const override { return name_; }

  bool canReach(const connect::Endpoint& self, const connect::Endpoint& peer) const override {
    return real_->canReach(self, peer);
  }

  bool needsTcp() const override { return real_->needsTcp(); }

  void checkMembers(const connect::Endpoint& self, Endpoints members) const override {
    real_->checkMembers(self, members);
  }

  transport::GroupOffer prepareGroup(const connect::Endpoint& self, Endpoints members,
                                     MemoryBudget& budget) override {
    return real_->prepareGroup(self, members, budget);
  }

  std::unique_ptr<transport::Connector> makeConnector(transport::ConnectorHooks hooks) override {
    if (faults_.connectsOnce && faults_.hasLinked) throw Error("the test allows no other link");
    hooks.onLink = [this, onLink = hooks.onLink](std::unique_ptr<transport::Link> link) {
      faults_.hasLinked = true;
      if (faults_.onNewLink) faults_.onNewLink();
      onLink(std::make_unique<FaultyLink>(std::move(link), faults_));
    };
    return real_->makeConnector(std::move(hooks));
  }

  void reconsider(const connect::Endpoint& peer) override { real_->reconsider(peer); }
  bool pollPaths() override { return real_->pollPaths(); }

  std::unique_ptr<transport::MemoryHandle> registerMemory(Bytes bytes) override {
    return std::make_unique<CountedHandle>(real_->registerMemory(bytes), faults_.registrations);
  }

  std::unique_ptr<transport::MemoryHandle> registerForCall(const transport::CallMemory& memory,
                                                           MemoryBudget& budget) override {
    ++faults_.callRegistrations;
    return std::make_unique<CountedHandle>(real_->registerForCall(memory, budget),
                                           faults_.registrations);
  }

  transport::LinkEstimate estimate(const connect::Endpoint& self, Endpoints peers) const override {
    return faults_.cost ? transport::LinkEstimate{*faults_.cost} : real_->estimate(self, peers);
  }

 private:
  const std::unique_ptr<Provider> real_;
  const std::string name_;
  LinkFaults& faults_;
};

}  // namespace

LinkFaults::LinkFaults()
    : resumed_(os::FileDescriptor::open("eventfd", [] { return eventfd(0, EFD_CLOEXEC); })) {}

void LinkFaults::resume() {
  stallAt = kNever;
  eventfd_write(resumed_.get(), 1);
}

transport::Providers faultyProviders(transport::Providers providers, LinkFaults& faults) {
  for (auto& provider : providers)
    provider = std::make_unique<FaultyProvider>(std::move(provider), faults);
  return providers;
}

void runFaultyRanks(std::span<LinkFaults> faults, const std::function<Options(int)>& optionsOf,
                    const std::function<void(Communicator&)>& body) {
  const auto store = std::make_shared<MemoryStore>();
  const int size = static_cast<int>(faults.size());
  runThreads(size, [&](int rank) {
    const Options options = optionsOf(rank);
    const auto context = std::make_shared<communicator::Context>(
        options, faultyProviders(transport::builtInProviders(options), faults[rank]));
    Communicator world =
        communicator::Group::formAt({store, rank, size, options, context}, options);
    body(world);
  });
}

}  // namespace wigwag::test
