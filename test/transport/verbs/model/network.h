#pragma once

#include <infiniband/verbs.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "test/transport/verbs/model/model.h"

namespace wigwag::test {

// Aborts with `what` unless `isSo`.
void require(bool isSo, const char* what);

struct Adapter : ibv_device {
  static constexpr std::uint32_t kLargestMessage = 40'000;

  bool isInfiniBand = false;
  std::uint8_t network = 0;
  std::uint8_t host = 1;
  std::uint8_t activePort = 2;
  std::uint8_t routableIndex = 3;
  ibv_mtu mtu = IBV_MTU_4096;
  std::uint8_t width = 2;
  std::uint32_t extendedSpeed = 0;
  bool isInPod = false;
  bool isRare = false;
  bool isDown = false;
  bool isAddressMoved = false;
  bool hasFailed = false;
  int failingConnects = 0;
  std::size_t bytesSent = 0;

  std::vector<ibv_gid_entry> gids() const;
  std::uint32_t addressIndex() const { return routableIndex + (isAddressMoved ? 2U : 0U); }
};

inline Adapter& adapterOf(ibv_context* context) { return *static_cast<Adapter*>(context->device); }

struct Memory : ibv_mr {
  int access = 0;
};

struct Completions : ibv_cq {
  std::deque<ibv_wc> entries;
  bool isArmed = false;
  unsigned unacknowledgedEvents = 0;
  int queuePairs = 0;

  void add(const ibv_wc& entry);
};

struct Posted {
  ibv_send_wr request;
  ibv_sge buffer;
  std::vector<char> inlined;
};

struct Queue : ibv_qp {
  ibv_qp_cap capacity{};
  ibv_qp_attr link{};  // as it was connected
  std::deque<Posted> writes;
  std::deque<std::uint64_t> unacknowledged;
  std::deque<std::uint64_t> receives;
  int pkeyIndex = 0;
  int tries = 0;

  void complete(std::uint64_t tag, ibv_wc_status status, std::uint32_t immediate = 0);
  void enterErrorState();
};

// All that the model's devices share, and the thread that carries their writes.
class Network final : public Model {
 public:
  static Network& instance();

  void holdWrites(bool holds) override { set(holdsWrites_, holds); }
  void holdAcknowledgements(bool holds) override { set(holdsAcknowledgements_, holds); }
  void cutCables(bool isCut) override { set(isCut_, isCut); }
  void cutCableOf(const std::string& device) override { set(cutDevice_, device); }
  void cutCablesFor(std::chrono::seconds time) override { set(outage_, time); }
  void limitPackets(std::size_t bytes) override { set(longestPacket_, bytes); }
  void holdConnects(bool holds) override { set(holdsConnects, holds); }
  std::size_t heldConnects() override { return get(connectsHeld); }
  void failConnects(const std::string& device, int count) override {
    set(adapterNamed(device).failingConnects, count);
  }
  void setPortDown(const std::string& device, bool isDown) override {
    change(device, &Adapter::isDown, isDown, isDown ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
  }
  void moveAddress(const std::string& device, bool isMoved) override {
    change(device, &Adapter::isAddressMoved, isMoved, IBV_EVENT_GID_CHANGE);
  }
  void failDevice(const std::string& device, bool hasFailed) override {
    change(device, &Adapter::hasFailed, hasFailed, IBV_EVENT_DEVICE_FATAL);
  }
  void failQueuePairs(const std::string& device) override;
  std::vector<std::tuple<int, int, int>> queueSettings() override;
  void copyOnFork(bool copies, int error) override {
    set(copiesOnFork, copies);
    set(forkInitError, error);
  }
  void showRareDevices(bool shows) override { set(showsRareDevices, shows); }
  void hideDevices(bool hides) override { set(hidesDevices, hides); }
  void holdThisThreadToTheLimit() override { isHeldToTheLimit = true; }
  std::size_t bytesSentBy(const std::string& device) override {
    return get(adapterNamed(device).bytesSent);
  }
  bool isIdle() override;
  std::size_t completionPolls() override { return get(polls); }
  std::size_t pinnedBytes() override { return get(pinned); }
  std::size_t openHandles() override { return get(handles); }
  void watch(const void* data, std::size_t bytes) override;
  std::size_t bytesReadFromWatched() override { return get(read_); }
  std::size_t bytesWrittenToWatched() override { return get(written_); }
  std::size_t mostPinnedBytes() override { return get(mostPinned); }
  std::vector<Region> regionsOfWatched() override { return get(regions_); }

  void notePinned(const Memory& memory);

  static inline thread_local bool isHeldToTheLimit = false;

  std::mutex mutex;  // guards all below, and every handle
  std::condition_variable changed;
  std::deque<Adapter> adapters;
  std::map<std::uint32_t, Memory*> byLocalKey;
  std::map<std::uint32_t, Memory*> byRemoteKey;
  std::map<std::uint32_t, Queue*> queues;
  std::map<ibv_context*, std::deque<ibv_async_event>> events;  // unread, for each that is open
  std::size_t unacknowledgedEvents = 0;
  std::uint32_t lastNumber = 0;  // of any key or queue pair, so that no two are alike
  std::size_t handles = 0;
  std::size_t polls = 0;
  std::size_t pinned = 0;
  std::size_t mostPinned = 0;
  bool hidesDevices = false;
  bool showsRareDevices = false;
  bool holdsConnects = false;
  std::size_t connectsHeld = 0;
  bool copiesOnFork = true;
  int forkInitError = 0;

 private:
  Network();
  ~Network();

  template <class T>
  void set(T& setting, T value) {
    const std::lock_guard lock(mutex);
    setting = value;
    changed.notify_all();
  }

  template <class T>
  T get(const T& value) {
    const std::lock_guard lock(mutex);
    return value;
  }

  Adapter& adapterNamed(const std::string& device);
  void change(const std::string& device, bool Adapter::* state, bool value, ibv_event_type type);
  void run();
  bool serve(Queue& queue);
  Queue* reach(const Queue& queue) const;
  void carry(Queue& from, const Posted& write, Queue& to);

  bool holdsWrites_ = false;
  bool holdsAcknowledgements_ = false;
  bool isCut_ = false;
  std::string cutDevice_;
  std::chrono::seconds outage_{0};
  std::size_t longestPacket_ = 4096;
  bool isStopping_ = false;
  std::uint64_t watchedFrom_ = 0;
  std::uint64_t watchedBytes_ = 0;
  std::size_t read_ = 0;
  std::size_t written_ = 0;
  std::vector<Region> regions_;
  std::thread thread_;
};

}  // namespace wigwag::test
