#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "core/mutex.h"
#include "transport/mesh/control_channel.h"
#include "transport/mesh/data_channel.h"
#include "transport/mesh/mesh_services.h"

namespace wigwag::detail::mesh {

// The control channel and the data channel to one other mesh, and its loss.
class MeshPeer final : public Peer, private ChannelOwner {
 public:
  MeshPeer(MeshServices& mesh, const connect::Endpoint& endpoint)
      : mesh_(mesh),
        mutex_(mesh.mutex()),
        identity_(endpoint),
        latest_(endpoint),
        control_(mesh, latest_, *this),
        data_(mesh, latest_, control_, *this) {}

  const connect::Endpoint& endpoint() const override { return identity_; }
  void connectControl() override;
  std::shared_ptr<const void> hold() override;
  bool isControlConnected() const override { return isConnected_.load(); }
  bool hasIdleConnection() const override;
  bool awaitsIdleConnection() const override;
  void sendControl(std::string_view message) override;
  void sendVote(std::string_view message) override;
  void deliverBeforeLeaving() override;
  transport::Link* link() override;
  void requestDrain() override;
  void noteDeath() override;
  std::optional<Loss> loss() const override;
  PeerLiveness liveness() const override;
  std::optional<std::string> whyDialFails() const override;
  std::optional<std::string> whyLinkIsDown() const override;
  FaultCounts faultCounts() const override;
  std::string_view transportName() const override;
  resume::ReceiveRate receiveRate() const override;
  std::optional<Clock::duration> clockOffset() const override;

  // The mesh calls the rest with its mutex held. The analysis cannot see that this is `mutex_`, so
  // each of them asserts it.

  void updateAddresses(const connect::Endpoint& endpoint);
  void wantControl();
  void forward(const ReverseConnect& request);

  // Takes a connection on which the peer has authenticated itself, and answers its request.
  void accept(const connect::ConnectRequest& request,
              std::unique_ptr<connect::FramedSocket> connection);

  // Starts and finishes dials. `isTick` is true once in every timing::kDialTick.
  void advance(Clock::time_point now, bool isTick);
  bool needsTicks() const;
  // When `advance` is due, if that is sooner than a tick.
  Deadline nextPoll() const;

  void onHeartbeat(Clock::time_point now);
  bool needsHeartbeats() const;
  void notePathIsBack();

  void lose(Loss loss) override;
  // It is lost, or has never been used.
  bool isIdle() const;
  std::size_t reservedDescriptors() const;
  // One that has been closed as unused counts as none.
  bool hasLink() const;

  // Says goodbye, as soon as the queued messages are on their way. True once nothing is left to do.
  bool leave();
  bool isCutOff() const;
  // Ends the dials and the control connection.
  void disconnect() noexcept;

 private:
  void activate() WIGWAG_REQUIRES(mutex_);
  void guarded(const std::function<void()>& step) override;
  void notifyConnected() override;
  bool isUnused() override;
  bool closeUnusedLink() override;
  void onControlReconnected() override;
  void onControlFrame(connect::Frame frame) override;
  void onControlEnded(Loss loss) override;

  MeshServices& mesh_;
  Mutex& mutex_;
  const connect::Endpoint identity_;
  // With the latest addresses. It has no secret if the peer is known only from its own request.
  connect::Endpoint latest_ WIGWAG_GUARDED_BY(mutex_);

  // Written with the mutex held, and also read without.
  std::atomic<bool> isConnected_{false};
  std::atomic<bool> isLost_{false};
  std::atomic<bool> wantsLink_{false};
  std::atomic<transport::Link*> link_{nullptr};
  Loss loss_;  // fixed once `isLost_` is set

  ControlChannel control_ WIGWAG_GUARDED_BY(mutex_);
  DataChannel data_ WIGWAG_GUARDED_BY(mutex_);
  std::weak_ptr<const void> holders_ WIGWAG_GUARDED_BY(mutex_);
  bool isActive_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool isReportedDead_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::optional<Loss> deferredLoss_ WIGWAG_GUARDED_BY(mutex_);
  Deadline deferredUntil_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::mesh
