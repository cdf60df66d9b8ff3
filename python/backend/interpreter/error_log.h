#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <string>

#include "python/backend/common.h"

namespace wigwag::python::interpreter {

std::string messageOf(const std::exception_ptr& error);

// What an error says after the name of its call. All calls that fail for one reason share it.
std::string causeOf(std::string_view message);

// The errors of one group's asynchronous calls that Python has not been given. Thread-safe.
class ErrorLog {
 public:
  // Which other calls may yet fail for a cause: none, those of its group, or those of any group, as
  // when a rank has died. Once the cause has been raised, their errors count as seen too.
  enum class Reach : std::uint8_t { kCall, kGroup, kProcess };

  // A log that holds an error outlives its group, until the end of the program.
  static std::shared_ptr<ErrorLog> make();

  // These act on all logs of this process.
  static void noteRaised(const std::string& cause, Reach reach);
  // Takes back one raising of each error that `message` quotes. torch catches what escapes from a
  // callback, so the program has not seen that.
  static void noteEscaped(const std::string& message);
  // The first error whose cause is in `message`, or null.
  static std::exception_ptr quotedIn(const std::string& message);
  static std::exception_ptr anyUnseen();
  static void ignoreAll();

  void record(const std::exception_ptr& error);

  // The program has left the group behind, so none of its errors counts as unseen.
  void ignore() noexcept { isIgnored_ = true; }

  // Null if there is none.
  std::exception_ptr unseen();

 private:
  struct Record {
    std::exception_ptr first;
    int timesRaised = 0;
  };

  ErrorLog() = default;

  std::atomic<bool> isIgnored_ = false;
  Mutex mutex_;
  std::map<std::string, Record> errors_ WIGWAG_GUARDED_BY(mutex_);  // by cause
};

}  // namespace wigwag::python::interpreter
