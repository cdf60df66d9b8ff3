#include "python/backend/c10d/torch_group.h"

#include <utility>

#include "python/backend/common.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python {
namespace {

struct OpenGroups {
  Mutex mutex;
  std::vector<std::weak_ptr<TorchGroup>> all WIGWAG_GUARDED_BY(mutex);
};

// One call's error does not end the wait for the others. It is reported later, if nobody sees it.
void drainQuietly(DeviceBackend& backend) {
  for (;;) {
    try {
      return backend.drain();
    } catch (const Error&) {
    }
  }
}

}  // namespace

TorchGroup::TorchGroup(Communicator communicator, std::chrono::milliseconds timeout)
    : host_(std::move(communicator), timeout), cuda_(cuda::makeCudaBackend(host_)) {}

std::shared_ptr<TorchGroup> TorchGroup::open(Communicator communicator,
                                             std::chrono::milliseconds timeout) {
  std::shared_ptr<TorchGroup> group(new TorchGroup(std::move(communicator), timeout),
                                    [](TorchGroup* released) {
                                      // The calls in flight may need the GIL for their callbacks.
                                      if (!released->isInherited())
                                        interpreter::withoutGil([released] { delete released; });
                                    });
  auto& groups = processLocal<OpenGroups>();
  const MutexLock lock(groups.mutex);
  std::erase_if(groups.all, [](const auto& known) { return known.expired(); });
  groups.all.push_back(group);
  return group;
}

std::vector<std::shared_ptr<TorchGroup>> TorchGroup::all() {
  std::vector<std::shared_ptr<TorchGroup>> alive;
  auto& groups = processLocal<OpenGroups>();
  const MutexLock lock(groups.mutex);
  for (const auto& known : groups.all) {
    if (auto group = known.lock()) alive.push_back(std::move(group));
  }
  return alive;
}

cuda::CudaBackend& TorchGroup::requireCuda() const {
  WIGWAG_REQUIRE(cuda_, "this wigwag was built without CUDA. Put the CUDA Toolkit's nvcc on PATH ",
                 "and install wigwag again");
  return *cuda_;
}

void TorchGroup::abort(std::string_view reason) {
  if (!isInherited()) forEachDevice([reason](DeviceBackend& backend) { backend.abort(reason); });
}

void TorchGroup::drain() {
  if (!isInherited()) forEachDevice(drainQuietly);
}

void TorchGroup::drainCuda() {
  if (!isInherited() && cuda_) drainQuietly(*cuda_);
}

void TorchGroup::markFailureReported() {
  try {
    if (!isInherited()) host_.check();
  } catch (const Error&) {
  }
}

std::exception_ptr TorchGroup::unseenError() {
  if (isInherited()) return nullptr;
  const std::exception_ptr onGpu = cuda::unseenCudaFailure();
  return onGpu ? onGpu : host_.errors().unseen();
}

}  // namespace wigwag::python
