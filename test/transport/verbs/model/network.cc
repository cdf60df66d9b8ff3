#include "test/transport/verbs/model/network.h"

#include <net/if.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

namespace wigwag::test {
namespace {

// A write that reaches nobody is tried in each round. That takes up to a millisecond, and stands
// for this long.
constexpr std::chrono::milliseconds kRound{100};

std::chrono::nanoseconds retryTimeOf(const ibv_qp_attr& link) {
  return std::chrono::nanoseconds(4096LL << link.timeout) * (link.retry_cnt + 1);
}

char* checked(const std::map<std::uint32_t, Memory*>& keys, std::uint32_t key, const Queue& queue,
              std::uint64_t address, std::size_t bytes, int access) {
  const auto found = keys.find(key);
  require(found != keys.end(), "a write has a key of the wrong kind, or of memory that has gone");
  const Memory& memory = *found->second;
  const std::uint64_t offset = address - reinterpret_cast<std::uintptr_t>(memory.addr);
  require(memory.pd == queue.pd, "a write has another device's key");
  require(offset <= memory.length && bytes <= memory.length - offset, "a write is out of bounds");
  require((memory.access & access) == access, "a write goes to memory that is not writable");
  return static_cast<char*>(memory.addr) + offset;
}

}  // namespace

void require(bool isSo, const char* what) {
  if (isSo) return;
  std::fprintf(stderr, "the model of libibverbs: %s\n", what);
  std::abort();
}

// As the kernel fills a table: the addresses that no router passes come first.
std::vector<ibv_gid_entry> Adapter::gids() const {
  const ibv_gid linkLocal{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, network, host}};
  const ibv_gid ipv4{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, 0, network, host}};
  if (isInfiniBand) return {{linkLocal, 0, activePort, IBV_GID_TYPE_IB, 0}};
  if (isInPod) {
    // The host's interface has the same number in its namespace as the pod's has here.
    const ibv_gid loopback{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1}};
    return {{ipv4, 1, activePort, IBV_GID_TYPE_ROCE_V2, if_nametoindex("lo")},
            {loopback, routableIndex, activePort, IBV_GID_TYPE_ROCE_V2, if_nametoindex("lo")}};
  }
  return {{linkLocal, 0, 1, IBV_GID_TYPE_ROCE_V2, 0},
          {linkLocal, 0, activePort, IBV_GID_TYPE_ROCE_V1, 0},
          {linkLocal, 1, activePort, IBV_GID_TYPE_ROCE_V2, 0},
          {ipv4, addressIndex() - 1, activePort, IBV_GID_TYPE_ROCE_V1, 0},
          {ipv4, addressIndex(), activePort, IBV_GID_TYPE_ROCE_V2, 0}};
}

void Completions::add(const ibv_wc& entry) {
  require(std::ssize(entries) < cqe, "a completion queue has overflowed");
  entries.push_back(entry);
  if (std::exchange(isArmed, false)) eventfd_write(channel->fd, 1);
}

void Queue::complete(std::uint64_t tag, ibv_wc_status status, std::uint32_t immediate) {
  ibv_wc entry{};
  entry.wr_id = tag;
  entry.status = status;
  entry.imm_data = immediate;
  static_cast<Completions*>(send_cq)->add(entry);
}

void Queue::enterErrorState() {
  state = IBV_QPS_ERR;
  for (const auto tag : std::exchange(receives, {})) complete(tag, IBV_WC_WR_FLUSH_ERR);
}

Network& Network::instance() {
  static Network network;
  return network;
}

Network::Network() {
  const auto add = [&](const char* name, std::uint8_t network) -> Adapter& {
    Adapter& adapter = adapters.emplace_back();
    std::strcpy(adapter.name, name);
    adapter.network = network;
    return adapter;
  };
  add("iwarp0", 9).transport_type = IBV_TRANSPORT_IWARP;
  add("slow0", 2).width = 1;
  add("roce1", 1);
  add("roce0", 0);
  Adapter& second = add("roce0b", 0);
  second.host = 2;
  second.routableIndex = 7;
  second.mtu = IBV_MTU_1024;
  Adapter& infiniBand = add("ib0", 3);
  infiniBand.isInfiniBand = true;
  infiniBand.activePort = 1;
  Adapter& fastest = add("xdr0", 4);
  fastest.isRare = fastest.isInfiniBand = true;
  fastest.extendedSpeed = 256;
  Adapter& pod = add("pod0", 5);
  pod.isRare = pod.isInPod = true;
  thread_ = std::thread([this] { run(); });
}

Network::~Network() {
  set(isStopping_, true);
  thread_.join();
}

Adapter& Network::adapterNamed(const std::string& device) {
  return *std::ranges::find_if(adapters,
                               [&](const Adapter& adapter) { return device == adapter.name; });
}

void Network::change(const std::string& device, bool Adapter::* state, bool value,
                     ibv_event_type type) {
  const std::lock_guard lock(mutex);
  Adapter& adapter = adapterNamed(device);
  if (std::exchange(adapter.*state, value) == value) return;
  for (auto& [context, unread] : events) {
    if (&adapterOf(context) == &adapter) unread.push_back({{.port_num = adapter.activePort}, type});
  }
}

void Network::failQueuePairs(const std::string& device) {
  const std::lock_guard lock(mutex);
  for (const auto& [number, queue] : queues) {
    if (adapterOf(queue->context).name != device || queue->state != IBV_QPS_RTS) continue;
    events.at(queue->context).push_back({{.qp = queue}, IBV_EVENT_QP_FATAL});
    queue->enterErrorState();
  }
}

std::vector<std::tuple<int, int, int>> Network::queueSettings() {
  const std::lock_guard lock(mutex);
  std::vector<std::tuple<int, int, int>> settings;
  for (const auto& [number, queue] : queues) {
    const ibv_ah_attr& path = queue->link.ah_attr;
    if (queue->state == IBV_QPS_RTS)
      settings.emplace_back(path.grh.traffic_class, path.sl, queue->pkeyIndex);
  }
  return settings;
}

void Network::notePinned(const Memory& memory) {
  mostPinned = std::max(mostPinned, pinned += memory.length);
  const auto from = reinterpret_cast<std::uintptr_t>(memory.addr);
  if (from >= watchedFrom_ + watchedBytes_ || from + memory.length <= watchedFrom_) return;
  regions_.push_back({memory.addr, memory.length, (memory.access & IBV_ACCESS_REMOTE_WRITE) != 0,
                      (memory.access & IBV_ACCESS_RELAXED_ORDERING) != 0});
}

bool Network::isIdle() {
  const std::lock_guard lock(mutex);
  return std::ranges::all_of(queues,
                             [](const auto& entry) { return entry.second->writes.empty(); });
}

void Network::watch(const void* data, std::size_t bytes) {
  const std::lock_guard lock(mutex);
  watchedFrom_ = reinterpret_cast<std::uintptr_t>(data);
  watchedBytes_ = bytes;
  read_ = written_ = 0;
  mostPinned = pinned;
  regions_.clear();
}

// Queue pairs are passed over at random, so that one rail overtakes another.
void Network::run() {
  std::minstd_rand random;
  std::unique_lock lock(mutex);
  while (!isStopping_) {
    bool isBusy = false;
    for (const auto& [number, queue] : queues) {
      const bool waits = !queue->writes.empty() && random() % 2 == 0;
      isBusy = (waits ? !holdsWrites_ && queue->tries == 0 : serve(*queue)) || isBusy;
    }
    if (!isBusy) changed.wait_for(lock, std::chrono::milliseconds(1));
    lock.unlock();
    lock.lock();
  }
}

bool Network::serve(Queue& queue) {
  for (; !holdsAcknowledgements_ && !queue.unacknowledged.empty();
       queue.unacknowledged.pop_front()) {
    queue.complete(queue.unacknowledged.front(), IBV_WC_SUCCESS);
  }
  if (holdsWrites_ || queue.writes.empty()) return false;
  const Posted& write = queue.writes.front();
  if (queue.state == IBV_QPS_ERR) {
    queue.complete(write.request.wr_id, IBV_WC_WR_FLUSH_ERR);
  } else if (Queue* peer = reach(queue)) {
    queue.tries = 0;
    carry(queue, write, *peer);
  } else if (++queue.tries * kRound < retryTimeOf(queue.link)) {
    if (queue.tries * kRound >= outage_) outage_ = {};
    return false;
  } else {
    queue.complete(write.request.wr_id, IBV_WC_RETRY_EXC_ERR);
    queue.enterErrorState();
  }
  queue.writes.pop_front();
  return true;
}

Queue* Network::reach(const Queue& queue) const {
  const auto found = queues.find(queue.link.dest_qp_num);
  const std::size_t packet =
      std::min(queue.writes.front().buffer.length, 128U << queue.link.path_mtu);
  if (isCut_ || outage_.count() > 0 || packet > longestPacket_) return nullptr;
  if (found == queues.end() || found->second->state != IBV_QPS_RTS) return nullptr;
  Queue& peer = *found->second;
  const Adapter& from = adapterOf(queue.context);
  const Adapter& to = adapterOf(peer.context);
  if (from.name == cutDevice_ || from.isDown || from.hasFailed) return nullptr;
  const ibv_ah_attr& path = queue.link.ah_attr;
  const ibv_gid address = to.gids().back().gid;
  const bool isAddressed =
      from.isInfiniBand
          ? path.dlid == to.host
          : path.is_global != 0 && path.grh.sgid_index == from.addressIndex() &&
                path.grh.hop_limit > 1 && std::ranges::equal(path.grh.dgid.raw, address.raw);
  if (from.network != to.network || path.port_num != from.activePort || !isAddressed)
    return nullptr;
  require(peer.link.dest_qp_num == queue.qp_num && peer.link.rq_psn == queue.link.sq_psn,
          "two queue pairs are not connected to each other");
  require(queue.link.path_mtu == peer.link.path_mtu && queue.link.path_mtu <= from.mtu,
          "the MTU is wrong");
  return &peer;
}

void Network::carry(Queue& from, const Posted& write, Queue& to) {
  const auto& [address, key] = write.request.wr.rdma;
  if (const std::size_t bytes = write.buffer.length; bytes > 0) {
    const char* source = write.inlined.empty() ? checked(byLocalKey, write.buffer.lkey, from,
                                                         write.buffer.addr, bytes, 0)
                                               : write.inlined.data();
    std::memcpy(checked(byRemoteKey, key, to, address, bytes, IBV_ACCESS_REMOTE_WRITE), source,
                bytes);
    adapterOf(from.context).bytesSent += bytes;
    if (write.buffer.addr - watchedFrom_ < watchedBytes_) read_ += bytes;
    if (address - watchedFrom_ < watchedBytes_) written_ += bytes;
  }
  if (write.request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    require(!to.receives.empty(), "a write has met no receive");
    to.complete(to.receives.front(), IBV_WC_SUCCESS, write.request.imm_data);
    to.receives.pop_front();
  }
  if ((write.request.send_flags & IBV_SEND_SIGNALED) != 0) {
    from.unacknowledged.push_back(write.request.wr_id);
  }
}

Model* wigwagRdmaModel() { return &Network::instance(); }

}  // namespace wigwag::test
