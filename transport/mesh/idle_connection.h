#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "transport/connect/dial.h"
#include "transport/mesh/mesh_services.h"

namespace wigwag::detail::mesh {

// A connection to another rank that is held to see how it ends.
//
// When a process ends, its kernel resets each connection that has unread bytes, just as a firewall
// might. This one has none, so it gets an end of file. A living rank only ever resets it, or
// calls `noteLostVote` first if it is a Unix socket.
//
// That end of file can overtake frames of the control connection. So the one thing that is sent
// here is how many of those there were up to the latest vote, which the end cannot overtake. The
// side that dials sends that count at once, even if it is 0, and the other answers with its own. So
// once the answer is read, neither side has unread bytes. Until a count has arrived, the peer may
// be voting with no way to say so.
class IdleConnection {
 public:
  // Gets the peer's last count, if it has sent any on the connection that has ended.
  using OnEndOfFile = std::function<void(std::optional<std::uint64_t> framesUpToVote)>;

  // `onSettled` is called when `isPending` ends by itself.
  IdleConnection(MeshServices& mesh, const connect::Endpoint& peer, OnEndOfFile onEndOfFile,
                 std::function<void()> onSettled)
      : mesh_(mesh),
        peer_(peer),
        onEndOfFile_(std::move(onEndOfFile)),
        onSettled_(std::move(onSettled)) {}

  // Unless it is there or is being dialled. A failure is ignored: the job can do without.
  void dial(const os::SocketAddress& address);
  void advance(bool isTick);
  bool needsTicks() const { return dial_ != nullptr; }

  // The first dial since `reset` has neither been answered with a count nor failed.
  bool isPending() const { return isPending_; }

  void hold(std::unique_ptr<connect::FramedSocket> connection);
  void reset() noexcept;

  // Tells the peer, now and on each later connection.
  void noteVote(std::uint64_t frames);
  // The same with a count that is never reached, so that the peer is no witness from now on.
  void noteLostVote();
  // The peer's, of all that has arrived.
  std::optional<std::uint64_t> readLatestCount();
  // Both sides hold it, and the peer notes its votes on it.
  bool carriesVotes() const { return connection_ && peersVote_; }

 private:
  void read();
  void settle();

  MeshServices& mesh_;
  const connect::Endpoint& peer_;
  const OnEndOfFile onEndOfFile_;
  const std::function<void()> onSettled_;
  bool hasDialled_ = false;
  bool isPending_ = false;
  std::unique_ptr<connect::Dial> dial_;
  std::unique_ptr<connect::FramedSocket> connection_;
  std::uint64_t ownVote_ = 0;
  std::optional<std::uint64_t> peersVote_;
};

}  // namespace wigwag::detail::mesh
