#include "python/backend/interpreter/ctrl_c.h"

#include <Python.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <thread>
#include <utility>
#include <vector>

#include "python/backend/c10d/torch_group.h"

namespace wigwag::python::interpreter {
namespace {

sem_t interrupts;
void (*pythonsHandler)(int) = nullptr;
int marker = 0;
std::atomic<bool> isHandled = false;

void onInterrupt(int signal) {
  const int savedErrno = errno;
  isHandled = false;
  PyErr_SetInterruptEx(marker);
  pythonsHandler(signal);
  sem_post(&interrupts);
  errno = savedErrno;
}

bool mayBeWaitedFor(TorchGroup& group) {
  bool any = false;
  group.forEachDevice([&any](DeviceBackend& backend) { any = any || backend.mayBeWaitedFor(); });
  return any;
}

// A group that is idle at any moment is not the one that the main thread waits for.
void abortGroupsUnlessHandled() {
  std::vector<std::weak_ptr<TorchGroup>> busyGroups;
  for (const std::shared_ptr<TorchGroup>& group : TorchGroup::all()) busyGroups.push_back(group);
  const auto needsNoAbort = [&] {
    std::erase_if(busyGroups, [](const std::weak_ptr<TorchGroup>& busy) {
      const std::shared_ptr<TorchGroup> group = busy.lock();
      return !group || !mayBeWaitedFor(*group);
    });
    return busyGroups.empty() || isHandled;
  };
  if (detail::waitUntil(needsNoAbort, Clock::now() + timing::kTorchUnhandledCtrlC)) return;
  for (const auto& busy : busyGroups) {
    if (const std::shared_ptr<TorchGroup> group = busy.lock()) group->abort("it was interrupted");
  }
}

[[noreturn]] void serveInterrupts() {
  pthread_setname_np(pthread_self(), "wigwag-ctrl-c");
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (;;) {
    if (sem_wait(&interrupts) == 0) abortGroupsUnlessHandled();
  }
}

}  // namespace

void noteSignalsHandled() noexcept { isHandled = true; }

void watchForCtrlC(int markerSignal) {
  static pid_t watched = 0;  // a forked child has the handler, but not the thread
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const bool canChain = (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL &&
                        action.sa_handler != SIG_IGN;
  if (!canChain) return;
  if (std::exchange(watched, getpid()) != getpid()) {
    sem_init(&interrupts, 0, 0);
    std::thread(serveInterrupts).detach();
  }
  if (action.sa_handler == onInterrupt) return;
  marker = markerSignal;
  pythonsHandler = std::exchange(action.sa_handler, onInterrupt);
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace wigwag::python::interpreter
