#include "gloo_cuda/proxy/proxy.h"

#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "communicator/group.h"
#include "communicator/progress/call_queue.h"
#include "core/wait.h"
#include "gloo_cuda/group/device_error.h"
#include "gloo_cuda/protocol/proxy.h"
#include "gloo_cuda/tracing.h"

namespace wigwag::detail::gpu::proxy {

Proxy::Proxy(Communicator& ranks, const group::Workspace& workspace)
    : ranks_(ranks),
      health_(communicator::Group::of(ranks).health()),
      workspace_(workspace),
      at_(workspace.onHost()),
      thread_(os::startThread("wigwag-proxy", [this] { serve(); })) {}

Proxy::~Proxy() {
  isClosing_ = true;
  thread_.join();
}

void Proxy::serve() noexcept {
  try {
    while (awaitKernel(round_) && serveCall()) isServing_ = false;
    return;
  } catch (const PeerError& error) {
    // A message to a rank that has left does not fail a host's group, but a stream cannot retry.
    if (plan_.isMessage())
      health_.fail({fault::Failure::Kind::kUnreachable, error.ranks(), error.what()});
    health_.abort(std::current_exception());
  } catch (...) {
    health_.abort(std::current_exception());
  }
  workspace_.stop(protocol::kStopped);
  isServing_ = false;
}

// With one slice, this thread signals when it has done the work. With more, it signals before, for
// the slice before, so that the GPU copies meanwhile.
bool Proxy::serveCall() {
  isServing_ = true;
  plan_ = at_.control().doorbell;
  partBytes_.assign(at_.size, plan_.partBytes);
  for (int part = 0; plan_.isUneven && part < at_.size; ++part) {
    partBytes_[part] = at_.proxyTable[part + 1] - at_.proxyTable[part];
  }
  if (plan_.isMessage()) compareMessages();

  const bool runsAhead = plan_.barriers > plan_.slices;
  for (std::uint32_t slice = 0; slice < plan_.slices; ++slice) {
    if (!awaitKernel(round_ + slice)) return false;
    if (runsAhead) signalKernel(round_ + slice);
    const TraceRange range("proxy slice");
    const auto [input, output] = protocol::ProxySlice(plan_, at_, slice);
    plan_.isMessage() ? exchange(slice, input, output) : collect(slice, input, output);
  }
  round_ += plan_.barriers;
  if (!awaitKernel(round_ - 1)) return false;
  signalKernel(round_ - 1);
  return true;
}

// Acquires: pairs with the release in Primitives::signal.
bool Proxy::awaitKernel(Word round) {
  const Word& flag = at_.header(protocol::kKernelPeer).flags[round & 1];
  const auto hasSignalled = [&] {
    return protocol::isSameRound(loadWord(flag), protocol::flagFor(round, 0));
  };
  waitUntil([&] { return hasSignalled() || isClosing_; });
  return hasSignalled();
}

// Releases: pairs with the load in Primitives::awaitMember.
void Proxy::signalKernel(Word round) {
  storeWord(at_.header(protocol::kProxyPeer).flags[round & 1],
            protocol::flagFor(round, plan_.stamp));
  storeWord(at_.control().gates[0], 0);
}

// A host's receive would take a shorter message without complaint.
void Proxy::compareMessages() {
  const std::array sent{plan_.sent()};
  std::array told{plan_.expected()};
  Request sending;
  if (plan_.destination != protocol::kNoPeer)
    sending = ranks_.sendAsync(std::as_bytes(std::span(sent)), plan_.destination);
  if (plan_.source != protocol::kNoPeer)
    ranks_.receive(std::as_writable_bytes(std::span(told)), plan_.source);
  sending.wait();
  if (told[0] == plan_.expected()) return;
  health_.fail(
      group::messagesDiffer(health_.roster(), plan_.source, told[0], at_.rank, plan_.expected()));
  health_.check("receive");
}

void Proxy::exchange(std::uint32_t slice, const std::byte* input, std::byte* output) {
  const std::span out(input, plan_.sliceOf(plan_.sendBytes, slice).bytes);
  const std::span in(output, plan_.sliceOf(plan_.receiveBytes, slice).bytes);
  Request sending;
  if (!out.empty()) sending = ranks_.sendAsync(out, plan_.destination);
  if (!in.empty()) ranks_.receive(in, plan_.source);
  sending.wait();
}

// The GPU runs a user's reduction itself, on every rank's bytes for this one, in rank order.
CollectiveOp Proxy::gatherContributions(ConstBuffer input, std::byte* output) {
  const std::size_t own = counts_[at_.rank];
  CollectiveOp op{.input = input,
                  .output = Buffer(output, own * at_.size, DataType::kUInt8),
                  .root = plan_.signature.root};
  if (plan_.inputHasParts) {
    contributions_.assign(at_.size, own);
    op.collective = Collective::kAlltoallv;
    op.counts = counts_;
    op.outputCounts = contributions_;
  } else {
    op.collective =
        hasRoot(plan_.signature.collective) ? Collective::kGather : Collective::kAllgather;
  }
  return op;
}

// One slice of a collective is the same collective on shorter parts.
void Proxy::collect(std::uint32_t slice, const std::byte* input, std::byte* output) {
  communicator::Group& group = communicator::Group::of(ranks_);
  const call::Signature& signature = plan_.signature;
  const DataType type =
      plan_.reduces && !plan_.hasReduceTasks() ? signature.type : DataType::kUInt8;
  counts_.clear();
  for (const std::size_t bytes : partBytes_) {
    counts_.push_back(plan_.sliceOf(bytes, slice).bytes / sizeOf(type));
  }
  const Counts counts = counts_;
  const std::size_t whole = std::accumulate(counts.begin(), counts.end(), std::size_t{0});
  const ConstBuffer in(input, plan_.inputHasParts ? whole : counts[at_.rank], type);
  const Buffer out(output, plan_.outputHasParts ? whole : counts[at_.rank], type);

  CollectiveOp op{.collective = plan_.partBytes == 0 ? Collective::kBarrier : signature.collective,
                  .input = in,
                  .output = out,
                  .root = signature.root,
                  .reduction = plan_.reduction()};
  const CollectiveTraits traits = traitsOf(op.collective);
  if (traits.gathers() || traits.scatters()) op.counts = counts;
  if (plan_.hasReduceTasks()) op = gatherContributions(in, output);
  call::Call call = group.callBuilder().build(op);
  if (call.reduction != nullptr)
    call.reducer = reduce::Reducer(type, sizeOf(type), op.reduction, plan_.contributions);
  call.presented = &signature;
  group.calls().run(call);
}

}  // namespace wigwag::detail::gpu::proxy
