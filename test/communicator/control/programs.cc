#include "test/communicator/control/programs.h"

#include <cxxabi.h>
#include <ucontext.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "core/clock.h"

namespace wigwag::test {
namespace {

struct Unwind {};

// The exceptions that a thread is throwing and handling, as the Itanium C++ ABI lays them out. A
// program may wait in a catch block, so each needs its own.
struct ExceptionState {
  void* caught = nullptr;
  unsigned uncaught = 0;
};

constexpr std::size_t kStackBytes = 64 << 10;

Programs* current = nullptr;

}  // namespace

struct Programs::Program {
  int rank = 0;
  std::function<void()> body;  // empty once it has ended
  bool isWaiting = false;
  std::uint64_t sleeps = 0;  // those that have ended
  ExceptionState exceptions{};
  ucontext_t context{};
  ucontext_t caller{};
  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
};

Programs::Programs(Network& network) : network_(network) {
  current = this;
  detail::Clock::replace([]() noexcept { return current->network_.now(); }, sleep);
}

Programs::~Programs() {
  isEnding_ = true;
  for (Program& program : programs_) {
    if (program.body) resume(program);
  }
  detail::Clock::replace(nullptr);
}

void Programs::start(int rank, std::function<void()> body) {
  Program& program = programs_.emplace_back(Program{rank, std::move(body)});
  getcontext(&program.context);
  program.context.uc_stack = {program.stack.get(), 0, kStackBytes};
  program.context.uc_link = &program.caller;
  const auto run = [] {
    try {
      if (!current->isEnding_) current->running_->body();
    } catch (const Unwind&) {
    }
    current->running_->body = {};
  };
  makecontext(&program.context, run, 0);
  network_.schedule(network_.now(), rank, [this, &program] { resume(program); });
}

void Programs::poll(int rank) {
  for (Program& program : programs_) {
    if (program.rank == rank && std::exchange(program.isWaiting, false)) resume(program);
  }
}

void Programs::sleep(Duration time) {
  std::function<void()> wake;
  sleepUnlessWoken(time, wake);
}

void Programs::sleepUnlessWoken(Duration time, std::function<void()>& wake) {
  Program& program = *current->running_;
  wake = [&program, sleeps = program.sleeps] {
    if (program.sleeps != sleeps) return;
    ++program.sleeps;
    current->resume(program);
  };
  current->network_.schedule(current->network_.now() + time, program.rank, wake);
  current->suspend();
}

void Programs::waitUntil(const std::function<bool()>& isMet) {
  while (!isMet()) {
    current->running_->isWaiting = true;
    current->suspend();
  }
}

void Programs::resume(Program& program) {
  auto& exceptions = *reinterpret_cast<ExceptionState*>(abi::__cxa_get_globals());
  running_ = &program;
  std::swap(exceptions, program.exceptions);
  swapcontext(&program.caller, &program.context);
  std::swap(exceptions, program.exceptions);
}

void Programs::suspend() {
  if (!isEnding_) swapcontext(&running_->context, &running_->caller);
  if (isEnding_) throw Unwind{};
}

}  // namespace wigwag::test
