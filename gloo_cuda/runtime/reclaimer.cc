#include "gloo_cuda/runtime/reclaimer.h"

#include <algorithm>
#include <list>
#include <utility>
#include <vector>

#include "core/os/file_descriptor.h"

namespace wigwag::detail::gpu::runtime {
namespace {

struct Adopted {
  std::shared_ptr<void> object;
  std::function<bool()> isReady;
};

struct FreeList {
  const unsigned generation = os::forkGeneration();

  Mutex freeing;  // taken before `waiting`
  std::vector<Reclaimer::Registration*> groups WIGWAG_GUARDED_BY(freeing);

  Mutex waiting;
  std::list<Adopted> adopted WIGWAG_GUARDED_BY(waiting);
  std::vector<std::function<void()>> releases WIGWAG_GUARDED_BY(waiting);
};

// Never destroyed: CUDA may release a graph while the process exits.
FreeList& freeList() {
  static auto* const instance = new FreeList;
  return *instance;
}

void dropAdopted() {
  std::list<Adopted> ready;  // destroyed after the lock, since that frees memory
  const MutexLock lock(freeList().waiting);
  std::list<Adopted>& adopted = freeList().adopted;
  for (auto next = adopted.begin(); next != adopted.end();) {
    const auto entry = next++;
    if (!entry->isReady || entry->isReady()) ready.splice(ready.end(), adopted, entry);
  }
}

bool hasReleases() {
  const MutexLock lock(freeList().waiting);
  return !freeList().releases.empty();
}

// Locks the groups from number `next` on, and frees the memory if all of them are quiet.
void releaseIfQuiet(FreeList& list, std::size_t next) WIGWAG_REQUIRES(list.freeing) {
  if (next < list.groups.size()) {
    const Reclaimer::Registration& group = *list.groups[next];
    if (!group.launches.tryLock()) return;
    const MutexLock lock(group.launches, std::adopt_lock);
    if (group.isQuiet()) releaseIfQuiet(list, next + 1);
    return;
  }
  MutexLock lock(list.waiting);
  const std::vector<std::function<void()>> releases = std::exchange(list.releases, {});
  lock.unlock();
  for (const auto& release : releases) release();
}

// A forked child has neither the parent's CUDA context nor its threads.
bool isInherited() { return freeList().generation != os::forkGeneration(); }

}  // namespace

Reclaimer::Registration::Registration(Mutex& ofLaunches, std::function<bool()> check)
    : launches(ofLaunches), isQuiet(std::move(check)) {
  const MutexLock lock(freeList().freeing);
  freeList().groups.push_back(this);
}

Reclaimer::Registration::~Registration() {
  const MutexLock lock(freeList().freeing);
  std::erase(freeList().groups, this);
}

void Reclaimer::free(std::function<void()> release) {
  if (isInherited()) return;
  {
    const MutexLock lock(freeList().waiting);
    freeList().releases.push_back(std::move(release));
  }
  sweep();
}

void Reclaimer::adopt(std::shared_ptr<void> object, std::function<bool()> isReady) {
  const MutexLock lock(freeList().waiting);
  freeList().adopted.push_back({std::move(object), std::move(isReady)});
}

bool Reclaimer::isQuiet() {
  FreeList& list = freeList();
  if (!list.freeing.tryLock()) return false;
  const MutexLock lock(list.freeing, std::adopt_lock);
  return std::ranges::all_of(list.groups, [](const auto* group) { return group->isQuiet(); });
}

void Reclaimer::sweep() {
  if (isInherited()) return;
  dropAdopted();
  if (!hasReleases()) return;
  const MutexLock lock(freeList().freeing);
  releaseIfQuiet(freeList(), 0);
}

}  // namespace wigwag::detail::gpu::runtime
