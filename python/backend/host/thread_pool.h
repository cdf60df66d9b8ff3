#pragma once

#include <functional>
#include <memory>

namespace wigwag::python::host {

// Runs jobs that may block, even on each other, so it starts as many threads as that takes.
//
// Jobs start one at a time, in order: the next one starts once a job calls `letNextStart`, or
// returns. A job calls that before it does anything that could wait for another job.
class ThreadPool {
 public:
  using Job = std::function<void(const std::function<void()>& letNextStart)>;

  explicit ThreadPool(const char* threadName);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { close(); }

  // What `job` throws is dropped.
  void post(Job job);

  // From now on a thread ends as soon as it finds no job. Does not wait.
  void close();

 private:
  class State;

  const std::shared_ptr<State> state_;
};

}  // namespace wigwag::python::host
