#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/mesh/control_channel.h"
#include "transport/resume/resumable_link.h"

namespace wigwag::detail::mesh {

// Makes the data link to one peer, and makes it again when it breaks. The mesh's mutex guards it.
//
// Each try has a number, its *epoch*, and connectors of its own. Either side may begin a new epoch,
// and the other follows as soon as it sees that number. What belongs to an earlier epoch is
// dropped. The old link stays in use until the new one is there, unless it has broken.
//
// An even epoch looks for the best provider and routes. An odd one is for a link that is down: it
// takes the last provider, unless another is forced, on the route of the control connection. That
// is known to work, whereas finding the rails that do can take seconds.
//
// The side that dialled the control connection also dials the link, so links never cross and need
// only one direction of the network.
class DataChannel {
 public:
  // `peer` has the latest addresses.
  DataChannel(MeshServices& mesh, const connect::Endpoint& peer, ControlChannel& control,
              ChannelOwner& owner)
      : mesh_(mesh), peer_(peer), control_(control), owner_(owner) {}

  // Null until the first link is up, and the same ever after.
  transport::Link* link() const { return ownedLink_.get(); }

  void want();
  void onNewAddresses();
  // Whatever cut the control connection may have left the link deep in TCP's back-off.
  void onControlReconnected();
  void onControlFrame(const connect::Frame& frame);
  // Takes a connection for Purpose::kLink, and answers its request.
  void accept(std::uint64_t key, connect::FramedSocket& connection);

  void advance(Clock::time_point now, bool isTick);
  bool needsTicks() const;
  Deadline nextPoll() const { return nextPoll_; }
  void onHeartbeat(Clock::time_point now);
  bool needsHeartbeats() const {
    return (resumable_ != nullptr || outage_) && !hasEnded_ && !isClosedAsUnused_;
  }
  // A link that has lost a path tries to get it back with the next heartbeat.
  void notePathIsBack() { isPathBack_ = true; }

  // There is no link, or one that has carried nothing for timing::kUnusedTimeout.
  bool isUnused() const;
  // Closes such a link until either side uses it. False if this side has just done so.
  bool closeUnused();

  // Whether the peer may have accepted a link whose answer has not come yet.
  bool awaitsAnswer() const { return dial_ && dial_->hasSentRequest(); }
  // The control connection has ended, so the connectors can do no more.
  void stopConnectors() noexcept;
  // No other link will be made. What has arrived stays readable.
  void end();
  // The same, once the peer has been told if the link was closed.
  void leave();

  // Why the link is down, while it is being made again.
  std::optional<std::string> whyDown() const;
  std::size_t reservedDescriptors() const { return reservedDescriptors_; }
  std::string_view transportName() const { return transportName_; }
  std::uint64_t breaks() const { return breaks_; }
  std::uint64_t resentBytes() const {
    return resumable_ != nullptr ? resumable_->resentBytes() : 0;
  }
  resume::ReceiveRate receiveRate() const {
    return resumable_ != nullptr ? resumable_->receiveRate() : resume::ReceiveRate();
  }

 private:
  // By the provider's place in the list.
  using Connectors = std::map<std::size_t, std::unique_ptr<transport::Connector>>;

  bool isFallback() const { return epoch_ % 2 == 1; }
  // Whether a message or a dial with this key is for a connector that still matters.
  bool isCurrent(std::uint64_t key) const;
  // Begins the next epoch of that kind. `whyBroken` is for a break that the peer may not know of.
  void relink(bool isFallback, const std::string& whyBroken = {});
  void onRelink(std::uint64_t epoch, const std::string& whyBroken);
  void countBreak();
  bool hasLowerIdentity() const { return mesh_.dialContext().self.id < peer_.id; }
  void logHeldWarning();
  void enterEpoch(std::uint64_t epoch);
  void leaveEpoch();
  // For a connector's work. Once there is a link to go on with, an error costs only this try. So
  // does a PathDown before that.
  void tryStep(const std::function<void()>& step);

  transport::Connector& connectorOf(std::size_t provider);
  void advanceDial(bool isTick);
  void openSocket(std::uint64_t key, bool needsTcp);
  void adopt(std::size_t provider, std::unique_ptr<transport::Link> link);

  void poll(Clock::time_point now);
  bool isDown() const { return !status_.whyBroken.empty(); }
  bool hasMovedSince(const resume::ResumableLink::Status& earlier) const;
  void checkOutage();
  void countOutage(Clock::duration time);
  void failBack();

  MeshServices& mesh_;
  const connect::Endpoint& peer_;
  ControlChannel& control_;
  ChannelOwner& owner_;

  bool isWanted_ = false;
  bool hasPeerClosed_ = false;
  bool hasEnded_ = false;
  bool isClosedAsUnused_ = false;
  std::size_t reservedDescriptors_ = 0;

  // The present epoch.
  std::uint64_t epoch_ = 0;
  std::optional<std::size_t> linkedBy_;  // the provider, once it has made the link
  bool hasAsked_ = false;
  bool hasFailed_ = false;
  std::unique_ptr<connect::Dial> dial_;
  Connectors connectors_;

  Connectors earlierConnectors_;  // those of the link in use, if that is of an earlier epoch
  std::string_view transportName_;
  std::unique_ptr<transport::Link> ownedLink_;
  resume::ResumableLink* resumable_ = nullptr;  // the same, unless it cannot break

  resume::ResumableLink::Status status_;
  std::uint64_t lastAcknowledged_ = 0;  // at the last heartbeat
  std::uint64_t toldReceived_ = 0;
  bool isStalled_ = false;  // blocked since the last heartbeat or longer
  Deadline nextPoll_ = Deadline::max();
  Clock::time_point lastProgress_;
  Clock::time_point lastUse_;

  std::optional<Outage> outage_;
  resume::ResumableLink::Status atBreak_;
  std::string lastFailure_;
  bool wasDown_ = false;  // at the last heartbeat
  bool mustLogOutage_ = false;
  std::string heldWarning_;       // until the peer has said whether it logs that break
  std::uint64_t mendedIn_ = 0;    // the epoch of the link that ended that break
  std::uint64_t peersEpoch_ = 0;  // the highest in a kRelink
  Clock::duration linkedFor_{};   // counted in heartbeats
  std::uint64_t breaks_ = 0;
  std::uint64_t lastBreak_ = 0;    // the epoch that it began
  std::uint64_t countedUpTo_ = 0;  // an epoch too

  // The paths in use before the link was first replaced, until they are all in use again.
  std::vector<std::string> bestPaths_;
  std::size_t bestProvider_ = SIZE_MAX;  // the first in the list that has ever made a link
  Deadline nextFailBack_ = Deadline::max();
  bool isPathBack_ = false;  // since the last try began
};

}  // namespace wigwag::detail::mesh
