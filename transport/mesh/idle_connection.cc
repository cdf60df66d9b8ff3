#include "transport/mesh/idle_connection.h"

#include <utility>
#include <vector>

namespace wigwag::detail::mesh {

void IdleConnection::dial(const os::SocketAddress& address) {
  if (connection_ || dial_) return;
  dial_ = std::make_unique<connect::Dial>(mesh_.dialContext(), peer_, std::vector{address},
                                          connect::Purpose::kIdle);
  mesh_.wake();
}

void IdleConnection::advance(bool isTick) try {
  if (!dial_) return;
  if (auto result = dial_->advance(isTick)) return hold(std::move(result->connection));
  if (dial_->hasFailed()) dial_.reset();
} catch (const ResourceError&) {
  dial_.reset();
}

void IdleConnection::hold(std::unique_ptr<connect::FramedSocket> connection) {
  dial_.reset();
  connection_ = std::move(connection);
  connection_->setResetOnClose(true);
  connection_->onReadable([this] { read(); });
}

void IdleConnection::read() {
  bool isEndOfFile = false;
  try {
    if (!connection_->receive(0)) return;
  } catch (const connect::StreamEnded& end) {
    isEndOfFile = end.error() == 0;
  } catch (const Error&) {  // nothing should come here, so it is of no more use
  }
  connection_.reset();
  if (isEndOfFile) onEndOfFile_();
}

void IdleConnection::reset() noexcept {
  dial_.reset();
  connection_.reset();
}

}  // namespace wigwag::detail::mesh
