#include "gloo_cuda/devices/host_device.h"

#include <wigwag/error.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/os/shared_memory.h"
#include "core/os/system.h"
#include "core/wait.h"
#include "gloo_cuda/devices/host_block.h"
#include "gloo_cuda/devices/host_operands.h"
#include "gloo_cuda/runtime/compiled_reduction.h"

namespace wigwag::detail::gpu::devices {
namespace {

// The `Block` of protocol/message_copy.h, with one thread.
struct HostMessageBlock {
  static int thread() { return 0; }
  static int index() { return 0; }
  static void sync() {}
  static void fenceForHost() {}
  static void pause() { Clock::sleepFor(timing::kMemoryPoll.shortest); }
  static Word load(const Word& word) { return loadWord(word); }
  static Word share(const Word& word) { return loadWord(word); }
  static void store(Word& word, Word value) { storeWord(word, value); }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes, bool /*crossesBus*/) const {
    copyOnHost(at.operandAt(to), at.operandAt(from), {0, bytes});
  }

  protocol::Addresses at;
};

}  // namespace

HostDevice::HostDevice() : info_{.context = os::randomId(), .isHost = true} {}

Memory HostDevice::allocate(std::size_t bytes) {
  const auto pages = std::make_shared<os::SharedMemory>(os::SharedMemory::createFile(bytes));
  return {pages, pages->data()};
}

std::string HostDevice::exportMemory(const Memory& /*memory*/) {
  throw SetupError("a rank with host buffers has no GPU memory to share");
}

Memory HostDevice::importMemory(const std::string& /*handle*/) {
  throw SetupError("a rank with host buffers cannot map GPU memory");
}

void HostDevice::launch(const KernelLaunch& launch, int /*blocks*/, Stream /*stream*/) {
  runBlockOnHost(launch, 0, 1);
}

void HostDevice::copyMessage(const protocol::MessageCopy& copy, int /*blocks*/, Stream /*stream*/) {
  protocol::StridedLayout layout = copy.layout;
  HostMessageBlock block{{.table = reinterpret_cast<Word*>(&layout)}};
  protocol::runMessageCopy(block, copy);
}

void HostDevice::requireRunnable(const KernelPlan& plan) {
  if (runtime::CompiledReduction::of(*plan.custom) == nullptr) return;
  throw ArgumentError("a rank with host buffers takes a Reduction::custom, not a compiled one");
}

void HostDevice::runReduceTask(protocol::ReduceTask* task, const KernelPlan& plan, int /*blocks*/,
                               Stream /*stream*/) {
  const reduce::Reducer reducer(plan.signature.type, plan.elementSize, *plan.custom, 1);
  reduceOnHost(*task, reducer, {0, task->bytes});
  const protocol::ReduceTask::PlanEnd end = std::exchange(task->end, {});
  if (end.running == nullptr) return;
  task->bytes = 0;
  const auto store = [](protocol::Address* word, Word value) {
    storeWord(*reinterpret_cast<Word*>(word), value);
  };
  store(end.running, 0);
  store(end.owner, 0);
  if (end.ticket != 0) store(end.ticketWord, end.ticket);
}

void HostDevice::upload(Word* to, std::span<const Word> words, Stream /*stream*/) {
  std::ranges::copy(words, to);
}

void HostDevice::copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

void HostDevice::runOnWords(std::span<const WordOperation> operations, Stream /*stream*/) {
  using enum WordOperation::Kind;
  for (const WordOperation& operation : operations) {
    if (operation.kind == kWrite) {
      storeWord(*const_cast<Word*>(operation.word), operation.value);
      continue;
    }
    waitUntil([&] {
      const Word seen = loadWord(*operation.word);
      return operation.kind == kAwaitEqual ? seen == operation.value : seen >= operation.value;
    });
  }
}

const nccl::NcclApi& HostDevice::loadNccl() { throw SetupError("it has no GPU"); }

}  // namespace wigwag::detail::gpu::devices
