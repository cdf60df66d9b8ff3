// Completion queues and queue pairs, over libibverbs.

#include <arpa/inet.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <utility>

#include "core/os/system.h"
#include "core/timing.h"
#include "transport/verbs/library.h"

namespace wigwag::detail::verbs {
namespace {

// Credits keep a write from arriving before its receive. Should one do so, it is only delayed.
constexpr std::uint8_t kRetryForEver = 7;

constexpr std::uint32_t kPacketNumberMask = 0xffffff;
constexpr std::uint8_t kHopLimit = 255;

// The `cq_context` of a completion queue points to one.
using Fault = std::atomic<const char*>;

class IbvQueuePair final : public QueuePair {
 public:
  IbvQueuePair(ibv_pd* domain, std::shared_ptr<ibv_cq> completions, std::uint8_t port,
               QueueSettings settings, std::size_t writes, std::size_t receives)
      : completions_(std::move(completions)), port_(port), settings_(settings) {
    // Nothing tells how much a device takes inline, but trying.
    for (const std::uint32_t inlineBytes : {208, 64, 0}) {
      ibv_qp_init_attr wanted{};
      wanted.send_cq = wanted.recv_cq = completions_.get();
      wanted.qp_type = IBV_QPT_RC;
      wanted.cap = {static_cast<std::uint32_t>(writes), static_cast<std::uint32_t>(receives), 1, 1,
                    inlineBytes};
      queue_.reset(library().ibv_create_qp(domain, &wanted));
      inlineBytes_ = wanted.cap.max_inline_data;
      if (queue_) break;
    }
    if (!queue_) throwVerbsError("cannot make a queue pair");

    ibv_qp_attr attributes{};
    attributes.port_num = port_;
    attributes.pkey_index = settings_.pkeyIndex;
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    errno = moveTo(IBV_QPS_INIT, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (errno != 0) throwVerbsError("cannot set up a queue pair");
  }

  QueueAddress address() const noexcept override { return {queue_->qp_num, firstPacket_}; }

  int connect(const PortPair& ports, QueueAddress peer) noexcept override {
    ibv_qp_attr attributes{};
    attributes.path_mtu = static_cast<ibv_mtu>(std::countr_zero(ports.mtu / 128));
    attributes.dest_qp_num = peer.number;
    attributes.rq_psn = peer.firstPacket;
    attributes.max_dest_rd_atomic = 1;
    attributes.min_rnr_timer = timing::kRdmaNotReadyDelayCode;
    ibv_ah_attr& path = attributes.ah_attr;
    path.port_num = port_;
    path.dlid = ports.lid;
    path.sl = settings_.serviceLevel;
    if (ports.isGlobal) {
      path.is_global = 1;
      std::ranges::copy(ports.destination.bytes, path.grh.dgid.raw);
      path.grh.sgid_index = ports.source.index;
      path.grh.hop_limit = kHopLimit;
      path.grh.traffic_class = settings_.trafficClass;
    }
    const int error = moveTo(IBV_QPS_RTR, attributes,
                             IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (error != 0) return error;

    attributes.sq_psn = firstPacket_;
    attributes.timeout = timing::kRdmaAckTimeoutExponent;
    attributes.retry_cnt = timing::kRdmaRetries;
    attributes.rnr_retry = kRetryForEver;
    attributes.max_rd_atomic = 1;
    return moveTo(IBV_QPS_RTS, attributes,
                  IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                      IBV_QP_MAX_QP_RD_ATOMIC);
  }

  bool write(const WriteRequest& write) noexcept override {
    ibv_sge buffer{reinterpret_cast<std::uintptr_t>(write.source.data()),
                   static_cast<std::uint32_t>(write.source.size()), write.localKey};
    ibv_send_wr request{};
    request.wr_id = write.tag;
    request.sg_list = &buffer;
    request.num_sge = write.source.empty() ? 0 : 1;  // a buffer of length 0 means 2 GiB to some
    request.opcode = write.immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
    request.imm_data = htonl(write.immediate.value_or(0));
    request.wr.rdma.remote_addr = write.target.address;
    request.wr.rdma.rkey = write.target.key;
    if (!write.isQuiet) request.send_flags |= IBV_SEND_SIGNALED;
    if (buffer.length > 0 && buffer.length <= inlineBytes_) request.send_flags |= IBV_SEND_INLINE;
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(queue_.get(), &request, &refused) == 0;
  }

  bool postReceives(std::size_t count, std::uint64_t tag) noexcept override {
    while (count > 0) {
      std::array<ibv_recv_wr, CompletionQueue::kBatch> requests;  // only the front is used
      const std::size_t batch = std::min(count, requests.size());
      for (std::size_t at = 0; at < batch; ++at) {
        requests[at] = {tag, at + 1 < batch ? &requests[at + 1] : nullptr, nullptr, 0};
      }
      ibv_recv_wr* refused = nullptr;
      if (ibv_post_recv(queue_.get(), requests.data(), &refused) != 0) return false;
      count -= batch;
    }
    return true;
  }

 private:
  int moveTo(ibv_qp_state state, ibv_qp_attr& attributes, int fields) noexcept {
    attributes.qp_state = state;
    return library().ibv_modify_qp(queue_.get(), &attributes, IBV_QP_STATE | fields);
  }

  std::shared_ptr<ibv_cq> completions_;
  std::uint8_t port_;
  QueueSettings settings_;
  // Random, so that late packets for an earlier queue pair with this number are not taken.
  std::uint32_t firstPacket_ = static_cast<std::uint32_t>(os::randomId()) & kPacketNumberMask;
  std::uint32_t inlineBytes_ = 0;
  Handle<ibv_qp> queue_{nullptr, library().ibv_destroy_qp};
};

class IbvCompletionQueue final : public CompletionQueue,
                                 public std::enable_shared_from_this<IbvCompletionQueue> {
 public:
  IbvCompletionQueue(std::shared_ptr<ibv_pd> domain, std::uint8_t port, QueueSettings settings,
                     std::size_t entries)
      : domain_(std::move(domain)),
        port_(port),
        settings_(settings),
        channel_(own(library().ibv_create_comp_channel(domain_->context),
                     library().ibv_destroy_comp_channel, "cannot make a completion channel")),
        queue_(own(library().ibv_create_cq(domain_->context, static_cast<int>(entries), &fault_,
                                           channel_.get(), 0),
                   library().ibv_destroy_cq, "cannot make a completion queue")) {
    if (fcntl(channel_->fd, F_SETFL, O_NONBLOCK) != 0) {
      throwVerbsError("cannot set up a completion channel");
    }
  }

  std::unique_ptr<QueuePair> makeQueuePair(std::size_t writes, std::size_t receives) override {
    return std::make_unique<IbvQueuePair>(domain_.get(),
                                          std::shared_ptr<ibv_cq>(shared_from_this(), queue_.get()),
                                          port_, settings_, writes, receives);
  }

  std::span<const WorkCompletion> poll() noexcept override {
    std::array<ibv_wc, kBatch> entries;  // only the front is used
    const int found = ibv_poll_cq(queue_.get(), kBatch, entries.data());
    if (found < 0) {
      done_[0] = {0, 0, "the completion queue has failed"};
      return {done_.data(), 1};
    }
    const auto count = static_cast<std::size_t>(found);
    for (std::size_t at = 0; at < count; ++at) {
      const ibv_wc& entry = entries[at];
      done_[at] = {
          entry.wr_id, ntohl(entry.imm_data),
          entry.status == IBV_WC_SUCCESS ? nullptr : library().ibv_wc_status_str(entry.status)};
    }
    return {done_.data(), count};
  }

  const char* fault() const noexcept override { return fault_; }

  int descriptor() const noexcept override { return channel_->fd; }

  void arm() noexcept override { ibv_req_notify_cq(queue_.get(), /*solicited_only=*/0); }

  void clearEvents() noexcept override {
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    while (library().ibv_get_cq_event(channel_.get(), &queue, &unused) == 0) {
      library().ibv_ack_cq_events(queue, 1);
    }
  }

 private:
  std::shared_ptr<ibv_pd> domain_;
  std::uint8_t port_;
  QueueSettings settings_;
  Fault fault_{nullptr};
  Handle<ibv_comp_channel> channel_;
  Handle<ibv_cq> queue_;
  std::array<WorkCompletion, kBatch> done_;
};

}  // namespace

std::shared_ptr<CompletionQueue> makeCompletionQueue(std::shared_ptr<ibv_pd> domain,
                                                     std::uint8_t port, QueueSettings settings,
                                                     std::size_t entries) {
  return std::make_shared<IbvCompletionQueue>(std::move(domain), port, settings, entries);
}

void noteQueueEvent(const ibv_async_event& event) noexcept {
  const ibv_event_type type = event.event_type;
  const bool isOfPair =
      type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR || type == IBV_EVENT_QP_ACCESS_ERR;
  if (!isOfPair && type != IBV_EVENT_CQ_ERR) return;
  const ibv_cq* const queue = isOfPair ? event.element.qp->send_cq : event.element.cq;
  *static_cast<Fault*>(queue->cq_context) = library().ibv_event_type_str(type);
}

}  // namespace wigwag::detail::verbs
