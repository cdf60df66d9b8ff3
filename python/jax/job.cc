#include "python/jax/job.h"

#include <algorithm>
#include <utility>

namespace wigwag::jax {
namespace {

detail::Mutex currentMutex;
std::shared_ptr<Job> currentJob WIGWAG_GUARDED_BY(currentMutex);

// The caller has an error to report already, so the destructor is not to print this one.
void abortQuietly(Communicator& group, std::string_view reason) {
  group.abort(reason);
  try {
    group.check();
  } catch (const Error&) {
  }
}

}  // namespace

ArgumentError unknownGroup() {
  return ArgumentError(
      "XLA used a group of devices that Wigwag did not find in the compiled program. Run the "
      "program through jax.jit, with a version of JAX that Wigwag supports");
}

Job::Job(Communicator world) : world_(std::make_shared<Communicator>(std::move(world))) {}

std::shared_ptr<Job> Job::current() {
  const detail::MutexLock lock(currentMutex);
  if (!currentJob) throw SetupError("call wigwag.jax.enable() before JAX starts its backend");
  return currentJob;
}

void Job::makeCurrent(std::shared_ptr<Job> job) {
  const detail::MutexLock lock(currentMutex);
  currentJob.swap(job);
}

void Job::announceGroup(std::vector<int> ranks) {
  const detail::MutexLock lock(mutex_);
  announced_ = std::move(ranks);
}

std::shared_ptr<Communicator> Job::takeGroup(int rank) {
  std::vector<int> ranks;
  {
    const detail::MutexLock lock(mutex_);
    ranks.swap(announced_);
    if (std::ssize(ranks) <= rank || ranks[rank] != world_->rank()) throw unknownGroup();
    const bool isWorld = std::ssize(ranks) == world_->size() && std::ranges::is_sorted(ranks);
    if (isWorld && !std::exchange(isWorldTaken_, true)) return world_;
  }

  auto group = std::make_shared<Communicator>(world_->subgroup(ranks));
  const detail::MutexLock lock(mutex_);
  subgroups_.push_back(group);
  return group;
}

void Job::abort(std::string_view reason) {
  abortQuietly(*world_, reason);
  const detail::MutexLock lock(mutex_);
  for (const std::weak_ptr<Communicator>& subgroup : subgroups_) {
    if (const auto group = subgroup.lock()) abortQuietly(*group, reason);
  }
}

}  // namespace wigwag::jax
