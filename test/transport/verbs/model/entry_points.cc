// The functions of libibverbs that Wigwag calls, over the model's network.

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "test/transport/verbs/model/network.h"

using namespace wigwag::test;

namespace {

constexpr std::uint32_t kMostInline = 64;

class Locked {
 public:
  Network* operator->() { return &network_; }

  void awaitChange() { network_.changed.wait(lock_); }

  template <class T>
  T* make() {
    ++network_.handles;
    return new T{};
  }

  template <class T>
  int destroy(T* handle) {
    --network_.handles;
    delete handle;
    return 0;
  }

 private:
  Network& network_ = Network::instance();
  std::unique_lock<std::mutex> lock_{network_.mutex};
};

int postSend(ibv_qp* handle, ibv_send_wr* request, ibv_send_wr** /*refused*/) {
  Locked network;
  auto& queue = *static_cast<Queue*>(handle);
  for (; request != nullptr; request = request->next) {
    require(queue.state >= IBV_QPS_RTS, "a write was posted before connecting");
    require(queue.writes.size() + queue.unacknowledged.size() < queue.capacity.max_send_wr,
            "a send queue has overflowed");
    Posted write{*request, request->num_sge > 0 ? *request->sg_list : ibv_sge{}, {}};
    require(write.buffer.length <= Adapter::kLargestMessage, "a write is past the largest message");
    if ((request->send_flags & IBV_SEND_INLINE) != 0) {
      require(write.buffer.length <= kMostInline, "a write is too long to go inline");
      const auto* bytes = reinterpret_cast<const char*>(write.buffer.addr);
      write.inlined.assign(bytes, bytes + write.buffer.length);
    }
    queue.writes.push_back(std::move(write));
  }
  network->changed.notify_all();
  return 0;
}

int postReceive(ibv_qp* handle, ibv_recv_wr* request, ibv_recv_wr** /*refused*/) {
  const Locked network;
  auto& queue = *static_cast<Queue*>(handle);
  for (; request != nullptr; request = request->next) queue.receives.push_back(request->wr_id);
  require(queue.receives.size() <= queue.capacity.max_recv_wr, "a receive queue has overflowed");
  return 0;
}

int pollQueue(ibv_cq* handle, int limit, ibv_wc* found) {
  Locked network;
  ++network->polls;
  auto& entries = static_cast<Completions*>(handle)->entries;
  const int count = std::min(limit, static_cast<int>(entries.size()));
  std::copy_n(entries.begin(), count, found);
  entries.erase(entries.begin(), entries.begin() + count);
  return count;
}

int armQueue(ibv_cq* handle, int /*solicitedOnly*/) {
  const Locked network;
  static_cast<Completions*>(handle)->isArmed = true;
  return 0;
}

// With active_speed_ex, which this header may lack.
int queryPort(ibv_context* context, std::uint8_t number, ibv_port_attr* port, std::size_t bytes) {
  constexpr std::size_t kExtendedSpeedOffset = 52;
  const Locked network;
  const Adapter& adapter = adapterOf(context);
  if (adapter.hasFailed) return EIO;
  port->state = number == adapter.activePort && !adapter.isDown ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  port->lid = adapter.isInfiniBand ? adapter.host : 0;
  port->max_mtu = IBV_MTU_4096;
  port->active_mtu = adapter.mtu;
  port->max_msg_sz = Adapter::kLargestMessage;
  port->active_speed = adapter.extendedSpeed == 0 ? 32 : 128;
  port->active_width = adapter.width;
  port->gid_tbl_len = 8;
  if (bytes >= kExtendedSpeedOffset + sizeof adapter.extendedSpeed) {
    std::memcpy(reinterpret_cast<char*>(port) + kExtendedSpeedOffset, &adapter.extendedSpeed,
                sizeof adapter.extendedSpeed);
  }
  return 0;
}

struct CompletionChannel : ibv_comp_channel {
  Completions* queue = nullptr;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int ibv_fork_init() { return Locked()->forkInitError; }

// Under another name, since only newer headers declare it and its type.
int forkStatus() asm("ibv_is_fork_initialized");
int forkStatus() { return Locked()->copiesOnFork ? 2 : 0; }

const char* ibv_wc_status_str(ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "flushed";
}

ibv_device** ibv_get_device_list(int* count) {
  Locked network;
  if (network->hidesDevices) return nullptr;
  auto* list = new ibv_device* [network->adapters.size() + 1] {};
  *count = 0;
  for (Adapter& adapter : network->adapters) {
    if (!adapter.isRare || network->showsRareDevices) list[(*count)++] = &adapter;
  }
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

ibv_context* ibv_open_device(ibv_device* device) {
  Locked network;
  auto* extended = network.make<verbs_context>();
  extended->query_port = queryPort;
  ibv_context* context = &extended->context;
  context->abi_compat = __VERBS_ABI_IS_EXTENDED;
  context->device = device;
  context->async_fd = eventfd(0, EFD_CLOEXEC);
  network->events[context];
  context->ops.post_send = postSend;
  context->ops.post_recv = postReceive;
  context->ops.poll_cq = pollQueue;
  context->ops.req_notify_cq = armQueue;
  return context;
}

int ibv_close_device(ibv_context* context) {
  Locked network;
  close(context->async_fd);
  network->events.erase(context);
  return network.destroy(verbs_get_ctx(context));
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  require((fcntl(context->async_fd, F_GETFL) & O_NONBLOCK) != 0, "reading an event would block");
  Locked network;
  auto& unread = network->events.at(context);
  if (unread.empty()) return -1;
  *event = unread.front();
  unread.pop_front();
  ++network->unacknowledgedEvents;
  return 0;
}

void ibv_ack_async_event(ibv_async_event* /*event*/) {
  Locked network;
  --network->unacknowledgedEvents;
  network->changed.notify_all();
}

const char* ibv_event_type_str(ibv_event_type type) {
  return type == IBV_EVENT_QP_FATAL ? "local work queue catastrophic error" : "unknown";
}

int ibv_query_device(ibv_context* context, ibv_device_attr* features) {
  features->phys_port_cnt = adapterOf(context).activePort;
  return 0;
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* table, std::size_t room,
                             std::uint32_t /*flags*/, std::size_t /*entryBytes*/) {
  const Locked network;
  const std::vector<ibv_gid_entry> gids = adapterOf(context).gids();
  return gids.size() > room ? -EINVAL : std::ranges::copy(gids, table).out - table;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  auto* domain = Locked().make<ibv_pd>();
  domain->context = context;
  return domain;
}

int ibv_dealloc_pd(ibv_pd* domain) { return Locked().destroy(domain); }

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* data, std::size_t bytes, std::uint64_t address,
                         unsigned access) {
  require(address == reinterpret_cast<std::uintptr_t>(data), "memory is pinned at another address");
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (Network::isHeldToTheLimit && bytes > limit.rlim_cur) {
    errno = ENOMEM;
    return nullptr;
  }
  Locked network;
  if (adapterOf(domain->context).hasFailed) {
    errno = EIO;
    return nullptr;
  }
  auto* memory = network.make<Memory>();
  memory->pd = domain;
  memory->addr = data;
  memory->length = bytes;
  memory->access = static_cast<int>(access);
  network->byLocalKey[memory->lkey = ++network->lastNumber] = memory;
  network->byRemoteKey[memory->rkey = ++network->lastNumber] = memory;
  network->notePinned(*memory);
  return memory;
}

int ibv_dereg_mr(ibv_mr* memory) {
  Locked network;
  network->byLocalKey.erase(memory->lkey);
  network->byRemoteKey.erase(memory->rkey);
  network->pinned -= memory->length;
  return network.destroy(static_cast<Memory*>(memory));
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* /*context*/) {
  auto* channel = Locked().make<CompletionChannel>();
  channel->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
  return channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  close(channel->fd);
  return Locked().destroy(static_cast<CompletionChannel*>(channel));
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user, ibv_comp_channel* channel,
                      int /*vector*/) {
  auto* queue = Locked().make<Completions>();
  queue->context = context;
  queue->cq_context = user;
  queue->cqe = entries;
  queue->channel = channel;
  return static_cast<CompletionChannel*>(channel)->queue = queue;
}

int ibv_destroy_cq(ibv_cq* handle) {
  Locked network;
  auto* queue = static_cast<Completions*>(handle);
  require(queue->queuePairs == 0, "a completion queue was destroyed before its queue pairs");
  require(queue->unacknowledgedEvents == 0, "an event was never acknowledged");
  return network.destroy(queue);
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** /*user*/) {
  if (eventfd_t count = 0; eventfd_read(channel->fd, &count) != 0) return -1;
  *queue = static_cast<CompletionChannel*>(channel)->queue;
  ++static_cast<Completions*>(*queue)->unacknowledgedEvents;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* queue, unsigned count) {
  static_cast<Completions*>(queue)->unacknowledgedEvents -= count;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  if (wanted->cap.max_inline_data > kMostInline) {
    errno = EINVAL;
    return nullptr;
  }
  Locked network;
  auto* queue = network.make<Queue>();
  queue->context = domain->context;
  queue->pd = domain;
  queue->send_cq = wanted->send_cq;
  queue->capacity = wanted->cap;
  ++static_cast<Completions*>(queue->send_cq)->queuePairs;
  return network->queues[queue->qp_num = ++network->lastNumber] = queue;
}

int ibv_modify_qp(ibv_qp* handle, ibv_qp_attr* attributes, int fields) {
  Locked network;
  auto& queue = *static_cast<Queue*>(handle);
  require(attributes->qp_state == queue.state + 1, "a queue pair has skipped a state");
  if (attributes->qp_state == IBV_QPS_RTR) {
    ++network->connectsHeld;
    while (network->holdsConnects) network.awaitChange();
    --network->connectsHeld;
    if (int& failures = adapterOf(queue.context).failingConnects; failures > 0) {
      --failures;
      return ETIMEDOUT;
    }
  }
  queue.state = attributes->qp_state;
  if ((fields & IBV_QP_PKEY_INDEX) != 0) queue.pkeyIndex = attributes->pkey_index;
  if ((fields & IBV_QP_AV) != 0) queue.link = *attributes;
  if ((fields & IBV_QP_SQ_PSN) != 0) queue.link.sq_psn = attributes->sq_psn;
  if ((fields & IBV_QP_TIMEOUT) != 0) queue.link.timeout = attributes->timeout;
  if ((fields & IBV_QP_RETRY_CNT) != 0) queue.link.retry_cnt = attributes->retry_cnt;
  return 0;
}

// It drops the events that are unread, and waits until the others are acknowledged.
int ibv_destroy_qp(ibv_qp* queue) {
  Locked network;
  while (network->unacknowledgedEvents > 0) network.awaitChange();
  std::erase_if(network->events.at(queue->context), [&](const ibv_async_event& event) {
    return event.event_type == IBV_EVENT_QP_FATAL && event.element.qp == queue;
  });
  network->queues.erase(queue->qp_num);
  --static_cast<Completions*>(queue->send_cq)->queuePairs;
  return network.destroy(static_cast<Queue*>(queue));
}
}
// NOLINTEND(readability-identifier-naming)
