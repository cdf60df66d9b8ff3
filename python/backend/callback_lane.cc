#include "python/backend/callback_lane.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "python/backend/turn.h"

namespace wigwag::python {
namespace {

constexpr std::chrono::milliseconds kTurnLookInterval{5};
constexpr std::chrono::milliseconds kLongestParked{20};
// After a collective of its own, a job may just be waiting for another thread to wake it.
constexpr std::chrono::milliseconds kLongestParkedAfterCall{250};
constexpr std::chrono::seconds kLongestTurn{5};
constexpr int kMostIdleThreads = 2;

// Tells when a job has stalled. To be asked every few milliseconds, by one thread at a time.
class StallTest {
 public:
  explicit StallTest(const Turn& turn) : turn_(turn) {}

  bool hasStalled(CallbackLane::Order order) {
    const Turn::Clock::time_point now = Turn::Clock::now();
    if (order == CallbackLane::Order::kLoose) return now - began_ >= kTurnLookInterval;
    const bool wasParked = std::exchange(isParked_, turn_.isParked());
    if (!wasParked || !isParked_) parkedSince_ = now;
    return now - turn_.idleSince() >= kLongestTurn ||
           now - parkedSince_ >= (turn_.hasCalled() ? kLongestParkedAfterCall : kLongestParked);
  }

 private:
  const Turn& turn_;
  const Turn::Clock::time_point began_ = Turn::Clock::now();
  Turn::Clock::time_point parkedSince_;
  bool isParked_ = false;
};

}  // namespace

// While jobs wait, one idle thread watches the job whose turn it is.
class CallbackLane::Crew : public std::enable_shared_from_this<Crew> {
 public:
  explicit Crew(Order order) : order_(order) {}

  void post(std::function<void()> job) {
    std::unique_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    // With no thread to be had, a future that ends here is better than one that never does.
    if (!summon() && turn_ == nullptr) {
      while (!jobs_.empty() && turn_ == nullptr) runNext(lock);
    }
  }

  bool isBusy() {
    const std::lock_guard lock(mutex_);
    return turn_ != nullptr || !jobs_.empty();
  }

  void close() {
    const std::lock_guard lock(mutex_);
    isClosed_ = true;
    wake_.notify_all();
  }

 private:
  // Has an idle thread look at the jobs. False if there is none, and none can be started.
  bool summon() {
    if (idle_ > 0) {
      wake_.notify_one();
      return true;
    }
    try {
      std::thread([self = shared_from_this()] { self->serve(); }).detach();
    } catch (const std::system_error&) {
      return false;
    }
    ++idle_;
    return true;
  }

  void serve() {
    pthread_setname_np(pthread_self(), "wigwag-callback");
    std::unique_lock lock(mutex_);
    while (!jobs_.empty() || (!isClosed_ && idle_ <= kMostIdleThreads)) {
      if (jobs_.empty()) {
        wake_.wait(lock);
      } else if (turn_ != nullptr && !turn_->hasStalled(order_)) {
        wake_.wait_for(lock, kTurnLookInterval);
      } else {
        --idle_;
        runNext(lock);
        ++idle_;
      }
    }
    --idle_;
  }

  void runNext(std::unique_lock<std::mutex>& lock) {
    const auto turn = std::make_shared<Turn>();
    StallTest test(*turn);
    turn_ = &test;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    if (!jobs_.empty()) summon();
    lock.unlock();
    turn->run(std::move(job));
    lock.lock();
    if (turn_ == &test) turn_ = nullptr;
  }

  const Order order_;
  std::mutex mutex_;  // guards the rest
  std::condition_variable wake_;
  std::deque<std::function<void()>> jobs_;
  StallTest* turn_ = nullptr;  // of the job whose turn it is
  int idle_ = 0;               // threads
  bool isClosed_ = false;
};

CallbackLane::CallbackLane(Order order) : crew_(std::make_shared<Crew>(order)) {}

CallbackLane::~CallbackLane() { crew_->close(); }

void CallbackLane::post(std::function<void()> job) { crew_->post(std::move(job)); }

bool CallbackLane::isBusy() const { return crew_->isBusy(); }

}  // namespace wigwag::python
