#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "transport/link.h"
#include "transport/verbs/ports.h"

// Owners of the handles of libibverbs. Only their implementation needs its headers.
namespace wigwag::detail::verbs {

// Memory that a device may reach, for as long as this lives.
class MemoryRegion {
 public:
  virtual ~MemoryRegion() = default;

  virtual std::uint32_t localKey() const noexcept = 0;
  virtual std::uint32_t remoteKey() const noexcept = 0;
};

// What devices may do with pinned memory. A completion always comes after the data that it tells
// of. But only with kOrderedWrite do two writes reach the memory in the order of their sending.
enum class Access : std::uint8_t { kRead, kWrite, kOrderedWrite };

struct RemoteMemory {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
};

struct WriteRequest {
  transport::Bytes source;
  std::uint32_t localKey = 0;
  RemoteMemory target;
  // If set, the write uses up one of the peer's receives, which completes with this value.
  std::optional<std::uint32_t> immediate;
  // The write completes with this tag once the peer's device has it. A quiet one does only if it
  // fails.
  std::uint64_t tag = 0;
  bool isQuiet = false;
};

struct QueueAddress {
  std::uint32_t number = 0;
  std::uint32_t firstPacket = 0;
};

// One end of a reliable connection. Once it is destroyed, none of its writes, in either direction,
// touches this host's memory.
class QueuePair {
 public:
  virtual ~QueuePair() = default;

  virtual QueueAddress address() const noexcept = 0;
  // Returns 0 or an errno. It may block for a second and give ETIMEDOUT, and can then be repeated.
  [[nodiscard]] virtual int connect(const PortPair& ports, QueueAddress peer) noexcept = 0;

  // These return whether the device took the request.
  [[nodiscard]] virtual bool write(const WriteRequest& write) noexcept = 0;
  [[nodiscard]] virtual bool postReceives(std::size_t count, std::uint64_t tag) noexcept = 0;
};

struct WorkCompletion {
  std::uint64_t tag = 0;
  std::uint32_t immediate = 0;
  const char* error = nullptr;
};

// Its queue pairs keep it alive.
class CompletionQueue {
 public:
  static constexpr std::size_t kBatch = 16;

  virtual ~CompletionQueue() = default;

  // Throws Error.
  virtual std::unique_ptr<QueuePair> makeQueuePair(std::size_t writes, std::size_t receives) = 0;

  // Up to kBatch completions. The view holds until the next call.
  virtual std::span<const WorkCompletion> poll() noexcept = 0;

  // The fatal error that RdmaDevice::readEvents has found for it or one of its queue pairs, or
  // null.
  virtual const char* fault() const noexcept = 0;

  // Turns readable with the first completion after `arm`, and stays so until `clearEvents`.
  virtual int descriptor() const noexcept = 0;
  virtual void arm() noexcept = 0;
  virtual void clearEvents() noexcept = 0;
};

// One open port. What it makes keeps it open. Thread-safe.
class RdmaDevice {
 public:
  virtual ~RdmaDevice() = default;

  // As it was when it was opened.
  virtual const Port& port() const noexcept = 0;
  // As it is now. It has no addresses while it cannot be used.
  virtual Port currentPort() = 0;

  // Takes in the device's asynchronous events. The three calls below tell what those have shown.
  virtual void readEvents() noexcept = 0;
  // Why a queue pair that was connected from this port as `ports` says cannot work now, or null.
  virtual const char* faultOf(const PortPair& ports) const noexcept = 0;
  // For good. It then makes no completion queue.
  virtual bool hasFailed() const noexcept = 0;
  // Whether the port has come up, or has got another address, since the last call.
  virtual bool takeRecovery() noexcept = 0;

  // Null, with the reason in errno, if the memory cannot be pinned.
  virtual std::unique_ptr<MemoryRegion> pin(transport::Bytes bytes, Access access) = 0;

  // The part of a caller's memory that is safe to pin in a process that may fork.
  virtual transport::Bytes pinnablePart(transport::Bytes bytes) const noexcept = 0;

  // Throws Error.
  virtual std::shared_ptr<CompletionQueue> makeCompletionQueue(std::size_t entries) = 0;
};

using Devices = std::vector<std::shared_ptr<RdmaDevice>>;

// Every port of this host. Throws SetupError if libibverbs is missing.
std::vector<Port> listPorts();

// What all the queue pairs of a rank put in their packets, from Options.
struct QueueSettings {
  std::uint8_t trafficClass = 0;
  std::uint8_t serviceLevel = 0;
  std::uint16_t pkeyIndex = 0;
};

// Throws Error.
std::shared_ptr<RdmaDevice> openDevice(const Port& port, QueueSettings settings);

}  // namespace wigwag::detail::verbs
