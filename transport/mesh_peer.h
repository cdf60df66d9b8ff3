#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "transport/channel.h"
#include "transport/dial.h"
#include "transport/mesh.h"
#include "transport/poller.h"
#include "transport/tcp/striping.h"
#include "transport/verbs/rdma.h"

namespace wigwag::detail {

// Asks the mesh `to` to dial the mesh `from`, which cannot reach it.
struct CallBack {
  std::uint64_t from = 0;
  std::uint64_t to = 0;
  std::uint64_t nonce = 0;
  std::uint64_t hopsLeft = 0;
};

// What a peer needs of its mesh.
class PeerHome {
 public:
  virtual ~PeerHome() = default;

  // Guards the mesh and all its peers. The other calls are made with it held.
  virtual std::mutex& mutex() = 0;
  virtual const DialContext& dialContext() = 0;
  virtual Rdma& rdma() = 0;
  // Has the mesh's thread call `MeshPeer::advance` soon.
  virtual void wake() noexcept = 0;
  // Has the mesh's thread make this call once it has let go of the mutex.
  virtual void notify(std::function<void(MeshObserver&)> call) = 0;
  virtual void relay(const CallBack& request) = 0;
  // Whether this many descriptors may be spent on what the job could do without.
  virtual bool reserveDescriptors(std::size_t count) = 0;
};

Transport transportBetween(const Endpoint& one, const Endpoint& other);

// The control connection and the data link to one other mesh.
//
// Either side dials the control connection. If both have got as far as asking, the lower identity's
// connection is kept. Whoever dialled that one also dials the data link, along the same route, so
// links never cross and need only one direction of the network to be open.
class MeshPeer final : public Peer {
 public:
  MeshPeer(PeerHome& home, const Endpoint& endpoint);

  const Endpoint& endpoint() const override { return identity_; }
  void connectControl() override;
  bool isControlConnected() const override { return isConnected_.load(); }
  void sendControl(std::string_view message) override;
  Link* link() override;
  std::optional<Loss> loss() const override;
  Silence silence() const override;

  // The rest is called with the mesh's mutex held.

  void learn(const Endpoint& endpoint);
  void answerCallBack();
  void forward(const CallBack& request);

  // Takes a connection on which the peer has proved itself, and tells it the verdict.
  void accept(const Visit& visit, std::unique_ptr<Channel> channel);

  // Starts and finishes dials. `isTick` is true once in every Dial::kTick.
  void advance(Clock::time_point now, bool isTick);
  bool needsTicks() const {
    return controlDial_ || linkDial_ || deferredLoss_ || striping_.needsTicks();
  }

  bool needsHeartbeats() const { return isConnected_ && control_->isTcp(); }
  void beat(Clock::time_point now);

  void lose(Loss loss);
  bool isLost() const { return isLost_.load(); }
  Link* linkIfUp() const { return link_.load(); }

  // Says goodbye, as soon as the queued messages are on their way. True once nothing is left to do.
  bool leave();
  // Ends the dials and the control connection.
  void hangUp() noexcept;

 private:
  template <class Step>
  void guarded(const Step& step);

  // On the control connection, if it is there.
  void tell(FrameType type, std::string_view payload);
  void advanceControl(bool isTick);
  void advanceLink(bool isTick);
  void negotiateRdma();
  void adoptControl(std::unique_ptr<Channel> channel);
  void adoptTcpLink(Channel& channel);
  void adoptLink(std::unique_ptr<Link> link);
  void stopDialling() noexcept;
  void readControl();
  void handle(Frame frame);
  void endControl(Loss loss);

  PeerHome& home_;
  const Endpoint identity_;
  Endpoint reach_;  // with the latest addresses, and no secret if it has only introduced itself

  // Written with the mutex held, and also read without.
  std::atomic<bool> isConnected_{false};
  std::atomic<bool> isLost_{false};
  std::atomic<bool> wantsLink_{false};
  std::atomic<Link*> link_{nullptr};

  bool wantsControl_ = false;
  std::unique_ptr<Dial> controlDial_;
  int ticksUnanswered_ = 0;
  std::unique_ptr<Channel> control_;
  std::optional<SocketAddress> dialledAt_;  // if this side dialled `control_`
  std::vector<std::string> unsent_;
  bool saidGoodbye_ = false;

  std::unique_ptr<Dial> linkDial_;
  bool askedForLink_ = false;
  Striping striping_;
  std::unique_ptr<verbs::Negotiation> rdma_;
  std::unique_ptr<Link> ownedLink_;

  std::optional<Loss> deferredLoss_;
  Deadline deferredUntil_;
  Loss loss_;  // fixed once `isLost_` is set
};

}  // namespace wigwag::detail
