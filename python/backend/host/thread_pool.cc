#include "python/backend/host/thread_pool.h"

#include <deque>
#include <system_error>
#include <thread>
#include <utility>

#include "python/backend/common.h"

namespace wigwag::python::host {

class ThreadPool::State : public std::enable_shared_from_this<State> {
 public:
  explicit State(const char* threadName) : threadName_(threadName) {}

  void post(Job job) {
    const MutexLock lock(mutex_);
    jobs_.push_back(std::move(job));
    wakeThread();
    // With no thread to be had, a job that runs here is better than one that never does.
    while (threads_ == 0 && canStartJob()) runNext();
  }

  void close() {
    const MutexLock lock(mutex_);
    isClosed_ = true;
    wake_.notifyAll();
  }

 private:
  static constexpr int kMostIdleThreads = 4;

  bool canStartJob() const WIGWAG_REQUIRES(mutex_) { return !jobs_.empty() && !isStarting_; }

  // The threads take signals, since a process that a callback starts inherits the thread's mask.
  void wakeThread() WIGWAG_REQUIRES(mutex_) {
    if (!canStartJob()) return;
    if (idle_ > 0) return wake_.notifyOne();
    try {
      std::thread([self = shared_from_this()] { self->serve(); }).detach();
      ++threads_;
      ++idle_;
    } catch (const std::system_error&) {  // a busy thread will do it
    }
  }

  void serve() {
    pthread_setname_np(pthread_self(), threadName_);
    MutexLock lock(mutex_);
    while (canStartJob() || (!isClosed_ && idle_ <= kMostIdleThreads)) {
      if (canStartJob()) {
        --idle_;
        runNext();
        ++idle_;
      } else {
        wake_.wait(lock);
      }
    }
    --idle_;
    --threads_;
  }

  void runNext() WIGWAG_REQUIRES(mutex_) {
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    isStarting_ = true;
    mutex_.unlock();
    bool hasLetNextStart = false;
    const auto letNextStart = [&] {
      if (std::exchange(hasLetNextStart, true)) return;
      const MutexLock lock(mutex_);
      isStarting_ = false;
      wakeThread();
    };
    try {
      job(letNextStart);
    } catch (...) {  // there is no caller to give it to
    }
    letNextStart();
    job = nullptr;
    mutex_.lock();
  }

  const char* const threadName_;
  Mutex mutex_;
  ConditionVariable wake_;
  std::deque<Job> jobs_ WIGWAG_GUARDED_BY(mutex_);
  bool isStarting_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool isClosed_ WIGWAG_GUARDED_BY(mutex_) = false;
  int threads_ WIGWAG_GUARDED_BY(mutex_) = 0;
  int idle_ WIGWAG_GUARDED_BY(mutex_) = 0;
};

ThreadPool::ThreadPool(const char* threadName) : state_(std::make_shared<State>(threadName)) {}

void ThreadPool::post(Job job) { state_->post(std::move(job)); }

void ThreadPool::close() { state_->close(); }

}  // namespace wigwag::python::host
