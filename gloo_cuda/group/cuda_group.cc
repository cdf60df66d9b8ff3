// A group's set-up, error checks and destruction. Its calls are in cuda_group_calls.cc.

#include "gloo_cuda/group/cuda_group.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/wait.h"
#include "core/wire.h"
#include "gloo_cuda/group/device_error.h"
#include "gloo_cuda/group/exchange.h"

namespace wigwag::detail::gpu::group {

CudaCommunicator CudaGroup::form(Communicator& world, const DeviceMaker& makeDevice, int ordinal,
                                 const CudaFailureDomain* domain) {
  return CudaCommunicator(std::make_shared<CudaGroup>(
      world, makeDevice, ordinal, domain != nullptr ? domain->state_ : nullptr));
}

CudaGroup& CudaGroup::of(const CudaCommunicator& communicator) {
  CudaGroup* const group = communicator.group_.get();
  if (group == nullptr) throw ArgumentError("this communicator has been moved from");
  if (group->isInherited()) throw ArgumentError("a forked child cannot use its parent's GPU");
  return *group;
}

CudaGroup::CudaGroup(Communicator& world, const DeviceMaker& makeDevice, int ordinal,
                     std::shared_ptr<FailureDomain> domain)
    : ranks_(communicator::Group::of(world).duplicate()),
      host_(communicator::Group::of(ranks_)),
      ordinal_(ordinal),
      domain_(std::move(domain)) {
  const std::vector<devices::DeviceInfo> devices = exchangeDeviceInfo(makeDevice);
  std::unique_ptr<nccl::NcclCommunicator> nccl = tryNccl(devices);
  choice_ = nccl ? chooseNccl(devices, rank())
                 : choosePath(devices, host_.topology().hostOf, rank(), host_.options().cudaPath);
  makeWorkspace(devices);
  planner_.emplace(choice_, workspace_->onDevice());
  launcher_.emplace(*device_, *workspace_, choice_,
                    launch::LaunchSequencer(host_.roster().id, devices, rank()),
                    [this] { checkForInterrupt(); });

  // No rank goes on, and launches a kernel that waits, while another is still calling CUDA.
  onAllRanks(ranks_, [&] {
    if (domain_) workspace_->mapDomain(*device_, domain_->mapPage());
    if (choice_.usesProxy()) proxy_.emplace(ranks_, *workspace_);
    if (nccl)
      nccl_.emplace(
          ranks_, std::move(nccl), *device_, *launcher_, *workspace_, domain_.get(),
          std::ranges::count(devices, device_->info().process, &devices::DeviceInfo::process) == 1);
    watchdog_.emplace(host_.health(), *workspace_, proxy_ ? &*proxy_ : nullptr,
                      nccl_ ? &nccl_->watch() : nullptr);
    // A graph can be launched unseen, so between threads it counts as in flight while it exists.
    registration_.emplace(launches_, [this] {
      return launcher_->isIdle() && (choice_.ranksInContext == 1 || graphs_ == 0);
    });
    return std::string();
  });
  status_->attach(*this);
  if (domain_) workspace_->setNumberInDomain(domain_->add(status_));
  const std::size_t slotBytes = workspace_->onDevice().slotBytes;
  log(host_.options().log, LogLevel::kInfo, "rank {} of {}: GPU calls use {}{}", rank(), size(),
      choice_.describe(), slotBytes > 0 ? fmt::format(", with 2 x {} KiB", slotBytes >> 10) : "");
}

CudaGroup::~CudaGroup() {
  drain();
  const std::exception_ptr unthrown = status_->detach();
  if (unthrown && !(domain_ && domain_->isReported())) {
    writeLog(LogLevel::kWarn,
             "a GPU call failed, and its error was never thrown: " + fault::textOf(unthrown));
  }
  if (host_.health().hasFailed()) workspace_->stop(protocol::kStopped);
}

std::vector<devices::DeviceInfo> CudaGroup::exchangeDeviceInfo(const DeviceMaker& makeDevice) {
  const CudaPath wanted = host_.options().cudaPath;
  const std::vector<std::string> infos = onAllRanks(ranks_, [&] {
    device_ = makeDevice();
    return WireWriter().put(wanted).put(device_->info()).bytes();
  });
  std::vector<devices::DeviceInfo> devices;
  for (const std::string& info : infos) {
    WireReader reader(info);
    if (const int other = static_cast<int>(devices.size()); reader.get<CudaPath>() != wanted) {
      throw SetupError(
          fmt::format("set-up on rank {}: rank {} has another WIGWAG_CUDA_PATH", rank(), other),
          {other});
    }
    devices.push_back(reader.get<devices::DeviceInfo>());
  }
  return devices;
}

std::unique_ptr<nccl::NcclCommunicator> CudaGroup::tryNccl(
    std::span<const devices::DeviceInfo> devices) {
  const Options& options = host_.options();
  if (!wantsNccl(devices, options)) return nullptr;
  nccl::NcclCommunicator::Refusal refusal;
  const bool spansHosts = std::ranges::max(host_.topology().hostOf) > 0;
  if (auto nccl = nccl::NcclCommunicator::form(ranks_, *device_,
                                               whyNcclIsBarred(options, spansHosts), refusal))
    return nccl;
  const std::string why = fmt::format("{} cannot use NCCL: {}",
                                      host_.roster().identify({refusal.rank}), refusal.reason);
  if (options.cudaPath == CudaPath::kNccl)
    throw SetupError(fmt::format("set-up on rank {}: WIGWAG_CUDA_PATH=nccl, but {}", rank(), why),
                     {refusal.rank});
  if (rank() == 0) {
    log(options.log, LogLevel::kWarn,
        "GPU calls go through host memory, which is slower, since {}. WIGWAG_CUDA_PATH=host "
        "chooses that with no warning.",
        why);
  }
  return nullptr;
}

// Some containers and drivers do not let processes share GPU memory. All ranks learn that together.
void CudaGroup::makeWorkspace(std::span<const devices::DeviceInfo> devices) {
  try {
    workspace_.emplace(ranks_, *device_, devices, choice_);
  } catch (const Error& error) {
    if (choice_.path != PathChoice::Path::kDirect || choice_.isOneContext ||
        host_.options().cudaPath != CudaPath::kAuto || host_.health().hasFailed()) {
      throw;
    }
    log(host_.options().log, LogLevel::kInfo, "rank {}: no direct path: {}", rank(), error.what());
    choice_.path = PathChoice::Path::kFused;
    workspace_.emplace(ranks_, *device_, devices, choice_);
  }
}

void CudaGroup::drain() noexcept {
  bool isLost = false;
  waitUntil([&] { return launcher_->isIdle() || isLost; }, Deadline::max(),
            [&] {
              isLost = device_->isLost();
              if (isLost) abort("its CUDA context has failed");
              try {
                checkForInterrupt();
              } catch (...) {
                // The group is aborted, so its calls end.
              }
            });
}

void CudaGroup::check(std::string_view what) try {
  checkDevice();
  host_.health().check(what);
} catch (...) {
  status_->settle();
  throw;
}

// The watchdog always turns a kernel's report into a failure of the group, within a second as a
// rule.
void CudaGroup::checkDevice() {
  if (workspace_->error() == protocol::kNoError) return;
  waitUntil([this] { return host_.health().hasFailed(); });
  if (!nccl_) host_.health().check(nameOfCall(workspace_->control().report));
  const std::string name = nccl_->verifier().nameOfOldest();
  host_.health().check(name.empty() ? "a call" : name);
}

// On the NCCL path in a failure domain the host fails a call, and it cannot write to GPU memory.
const std::uint64_t* CudaGroup::failureFlag() const {
  const protocol::Addresses& at = workspace_->onDevice();
  return nccl_ && domain_ ? &at.control().report.error : &at.counters->failed;
}

void CudaGroup::checkForInterrupt() {
  try {
    if (interruptCheck()) interruptCheck()();
  } catch (...) {
    abortOnInterrupt();
    throw;
  }
}

void CudaGroup::setTimeout(std::chrono::milliseconds timeout) {
  ranks_.setTimeout(timeout);
  watchdog_->updateTimeout();
}

}  // namespace wigwag::detail::gpu::group
