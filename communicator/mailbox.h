#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "communicator/context.h"
#include "communicator/courier.h"
#include "communicator/task.h"

namespace wigwag::detail {

// A group's tagged messages: it matches letters with receives, and ends each errand. Thread-safe.
class Mailbox final : public Task {
 public:
  Mailbox(Context& context, std::shared_ptr<Monitor> monitor, std::function<void()> interruptCheck);

  // These throw ArgumentError, or the group's error. The errand moves once `start` is called or
  // somebody waits for it. An `array` stands for `data`, and is copied.
  std::shared_ptr<Completion> send(ConstBuffer data, int destination, Tag tag,
                                   const StridedArray* array = nullptr);
  std::shared_ptr<Completion> receive(Buffer data, std::span<const int> sources, Tag tag,
                                      const StridedArray* array = nullptr);
  Request start(std::shared_ptr<Completion> completion);

  void withdraw(Completion& completion) override;

  // Withdraws the receives that have met no message, and waits for the rest.
  void drain() noexcept;
  // Then lets go of the links.
  void close() noexcept;

  bool hasWork() const noexcept override { return open_ > 0; }

 private:
  struct Outcome {
    std::shared_ptr<Errand> errand;
    std::exception_ptr error;
  };

  // What is known of one peer, from the first message or receive that involves it.
  struct Route {
    std::unique_ptr<Courier> courier;  // null once the peer has left and all that it sent is here
    std::size_t receivers = 0;         // unmatched receives that would take its letters
    bool isGone = false;
    bool isSuspected = false;

    bool isBusy() const { return courier && (receivers > 0 || courier->hasErrands()); }
  };

  Progress advance() override;
  void arm(SleepPlan& plan) override;
  void disarm() override;

  std::shared_ptr<Completion> post(std::shared_ptr<Errand> errand, const StridedArray* array);
  void withdrawIf(const std::function<bool(const Errand&)>& isUnwanted);
  void checkPeer(std::string_view where, int peer) const;

  // These need the driver's lock.
  bool work();
  void admit(const std::shared_ptr<Errand>& errand);
  void sendToSelf(const std::shared_ptr<Errand>& errand);
  void sort(Letter letter);
  void sortLate(Letter letter);
  void deliver(Letter& letter, const std::shared_ptr<Errand>& errand);
  std::shared_ptr<Errand> unpost(std::list<std::shared_ptr<Errand>>::iterator receive);
  Route& routeTo(int peer);
  void noticeEnd(int peer, Route& route);
  void failHopelessReceives();
  void endForLackOf(const std::vector<int>& leavers, std::shared_ptr<Errand> errand);
  Deadline watchClock();
  std::vector<std::shared_ptr<Errand>> errands() const;
  void failAll();
  void end(std::shared_ptr<Errand> errand, std::exception_ptr error);
  void announceOutcomes();

  Context& context_;
  std::atomic<std::size_t> open_{0};
  std::mutex mutex_;
  std::deque<std::shared_ptr<Errand>> posted_;  // not admitted yet

  std::map<int, Route> routes_;
  std::list<std::shared_ptr<Errand>> receives_;  // unmatched, oldest first
  std::list<Letter> letters_;                    // likewise
  std::map<std::uint64_t, std::shared_ptr<Errand>> waitingForSelf_;
  std::uint64_t lettersToSelf_ = 0;
  std::size_t enclosedForSelf_ = 0;
  std::deque<Outcome> outcomes_;
  Courier::News news_;
  Deadline nextClockCheck_;
};

}  // namespace wigwag::detail
