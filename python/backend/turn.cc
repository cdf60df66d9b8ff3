#include "python/backend/turn.h"

#include <sys/syscall.h>

#include <fstream>
#include <string>

namespace wigwag::python {
namespace {

thread_local Turn* turnOfThisThread = nullptr;

}  // namespace

std::shared_ptr<Turn> Turn::ofThisThread() {
  return turnOfThisThread != nullptr ? turnOfThisThread->shared_from_this() : nullptr;
}

void Turn::run(const std::function<void()> job) noexcept {
  turnOfThisThread = this;
  try {
    job();
  } catch (...) {  // NOLINT(bugprone-empty-catch): there is no caller to give it to
  }
  turnOfThisThread = nullptr;
}

std::shared_ptr<void> Turn::keep() {
  hasCalled_ = true;
  ++keepers_;
  return {nullptr, [self = shared_from_this()](void*) {
            self->idleSince_ = Clock::now();
            --self->keepers_;
          }};
}

bool Turn::isParked() const {
  if (keepers_ > 0) return false;
  std::ifstream file("/proc/self/task/" + std::to_string(thread_) + "/syscall");
  std::string call;
  std::string argument;
  file >> call;
  for (int i = 0; i < 4; ++i) file >> argument;
  return file && call == std::to_string(SYS_futex) && argument == "0x0";
}

}  // namespace wigwag::python
