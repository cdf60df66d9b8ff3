// The library's side of wigwag/_logging.py.

#include <sys/socket.h>
#include <unistd.h>
#include <wigwag/log.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "python/binding/bindings.h"

namespace wigwag::binding {
namespace {

// Sends each message as one packet, after its level. It never waits, not for the GIL either.
struct SocketSink {
  explicit SocketSink(int owned) : socket(owned) {}
  SocketSink(const SocketSink&) = delete;
  SocketSink& operator=(const SocketSink&) = delete;
  ~SocketSink() { close(socket); }

  void write(LogLevel level, std::string_view message) const {
    const std::string packet = std::string(1, static_cast<char>(level)).append(message);
    if (send(socket, packet.data(), packet.size(), MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
      throw std::runtime_error("the socket is full or shut");  // so it goes to standard error
  }

  const int socket;
};

}  // namespace

void bindLog(nb::module_& module) {
  module.def("_log_to_socket", [](int owned) {
    setLogSink(std::bind_front(&SocketSink::write, std::make_shared<SocketSink>(owned)));
  });
  module.def("_log_to_stderr", [] { setLogSink({}); });
}

}  // namespace wigwag::binding
