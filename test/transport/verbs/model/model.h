#pragma once

#include <chrono>
#include <cstddef>
#include <string>
#include <tuple>
#include <vector>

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
//
// These two are listed only after `showRareDevices`:
//
//   xdr0          InfiniBand at 800 Gb/s, which only active_speed_ex tells
//   pod0          RoCE, with a host's address and then one of this network namespace
namespace wigwag::test {

class Model {
 public:
  // A held write neither lands nor times out.
  virtual void holdWrites(bool holds) = 0;
  // Writes land, but their senders are not told until this ends.
  virtual void holdAcknowledgements(bool holds) = 0;
  virtual void cutCables(bool isCut) = 0;
  // Only that device's. An empty name mends it.
  virtual void cutCableOf(const std::string& device) = 0;
  // Cuts them all until a write has been retried for this long, in the model's own time.
  virtual void cutCablesFor(std::chrono::seconds time) = 0;
  // The switches drop longer packets.
  virtual void limitPackets(std::size_t bytes) = 0;
  // Connecting a queue pair blocks until this ends.
  virtual void holdConnects(bool holds) = 0;
  virtual std::size_t heldConnects() = 0;
  // The next `count` tries to connect a queue pair of that device time out.
  virtual void failConnects(const std::string& device, int count) = 0;
  // These four come with an asynchronous event.
  virtual void setPortDown(const std::string& device, bool isDown) = 0;
  // To another index in the table, and back, as when an interface is restarted.
  virtual void moveAddress(const std::string& device, bool isMoved) = 0;
  // It then carries and pins nothing.
  virtual void failDevice(const std::string& device, bool hasFailed) = 0;
  // Those that it has now go into the error state.
  virtual void failQueuePairs(const std::string& device) = 0;
  // Kernels before 5.12 do not. Then ibv_fork_init is needed, and returns `forkInitError`.
  virtual void copyOnFork(bool copies, int forkInitError = 0) = 0;
  virtual void hideDevices(bool hides) = 0;
  virtual void showRareDevices(bool shows) = 0;
  // Other threads may pin what they like. Each registration is counted by itself.
  virtual void holdThisThreadToTheLimit() = 0;

  virtual std::size_t bytesSentBy(const std::string& device) = 0;
  // The traffic class, service level and P_Key index of each connected queue pair.
  virtual std::vector<std::tuple<int, int, int>> queueSettings() = 0;
  // Whether every write has landed or failed.
  virtual bool isIdle() = 0;
  virtual std::size_t completionPolls() = 0;
  virtual std::size_t pinnedBytes() = 0;
  virtual std::size_t openHandles() = 0;

  // Starts the counts below from zero, for these bytes.
  virtual void watch(const void* data, std::size_t bytes) = 0;
  virtual std::size_t bytesReadFromWatched() = 0;
  virtual std::size_t bytesWrittenToWatched() = 0;
  virtual std::size_t mostPinnedBytes() = 0;
  struct Region {
    const void* data;
    std::size_t bytes;
    bool isWritable;
    bool isRelaxed;
  };
  // Every registration that has overlapped them.
  virtual std::vector<Region> regionsOfWatched() = 0;

 protected:
  ~Model() = default;
};

extern "C" Model* wigwagRdmaModel();

}  // namespace wigwag::test
