#pragma once

#include <cstddef>
#include <string>

// A stand-in for libibverbs, whose devices join the threads of one process. It needs no kernel
// support and runs under the sanitizers. It is stricter than Soft-RoCE, and aborts at what hardware
// would refuse or corrupt: the wrong key, a write past the largest message, memory that is no
// longer pinned, an overrun queue, a missing receive. Writes happen later, on a thread of its own.
//
//   roce0, roce1  RoCE on two networks. Port 1 is down, and only RoCE v2 over IPv4 gets through.
//   roce0b        on the network of roce0, with that address at another index, and a smaller MTU
//   slow0         RoCE on a third network, at a quarter of the speed
//   ib0           InfiniBand
//   iwarp0        of no use
namespace wigwag::test {

class Model {
 public:
  // A held write neither lands nor times out.
  virtual void holdWrites(bool holds) = 0;
  // Writes land, but their senders are not told until this ends.
  virtual void holdAcknowledgements(bool holds) = 0;
  virtual void cutCables(bool isCut) = 0;
  virtual void hideDevices(bool hides) = 0;
  // Other threads may pin what they like. Each registration is counted by itself.
  virtual void holdThisThreadToTheLimit() = 0;

  virtual std::size_t bytesSentBy(const std::string& device) = 0;
  virtual std::size_t pinnedBytes() = 0;
  virtual std::size_t openHandles() = 0;

  // Starts the three counts below from zero, for these bytes.
  virtual void watch(const void* data, std::size_t bytes) = 0;
  virtual std::size_t bytesReadFromWatched() = 0;
  virtual std::size_t bytesWrittenToWatched() = 0;
  virtual std::size_t mostPinnedBytes() = 0;

 protected:
  ~Model() = default;
};

extern "C" Model* wigwagRdmaModel();

}  // namespace wigwag::test
