#pragma once

#include <functional>
#include <memory>

#include "transport/connect/dial.h"
#include "transport/mesh/mesh_services.h"

namespace wigwag::detail::mesh {

// A connection to a rank of another host that carries nothing, and is held only to see how it ends.
//
// When a process ends, its kernel resets each connection that has unread bytes, just as a firewall
// might. This one has none, so it gets an end of file. A living rank only ever resets it.
class IdleConnection {
 public:
  IdleConnection(MeshServices& mesh, const connect::Endpoint& peer,
                 std::function<void()> onEndOfFile)
      : mesh_(mesh), peer_(peer), onEndOfFile_(std::move(onEndOfFile)) {}

  // Unless it is there or is being dialled. A failure is ignored: the job can do without.
  void dial(const os::SocketAddress& address);
  void advance(bool isTick);
  bool needsTicks() const { return dial_ != nullptr; }

  void hold(std::unique_ptr<connect::FramedSocket> connection);
  void reset() noexcept;

 private:
  void read();

  MeshServices& mesh_;
  const connect::Endpoint& peer_;
  const std::function<void()> onEndOfFile_;
  std::unique_ptr<connect::Dial> dial_;
  std::unique_ptr<connect::FramedSocket> connection_;
};

}  // namespace wigwag::detail::mesh
