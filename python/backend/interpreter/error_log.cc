#include "python/backend/interpreter/error_log.h"

#include <algorithm>
#include <string_view>
#include <vector>

namespace wigwag::python::interpreter {
namespace {

// A forked child starts with none, since its parent reports the errors so far.
struct ErrorLogs {
  Mutex mutex;  // taken before any log's
  std::vector<std::shared_ptr<ErrorLog>> all WIGWAG_GUARDED_BY(mutex);
};

std::vector<std::shared_ptr<ErrorLog>> allErrorLogs() {
  auto& logs = processLocal<ErrorLogs>();
  const MutexLock lock(logs.mutex);
  return logs.all;
}

}  // namespace

std::string messageOf(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  } catch (...) {
    return "an unknown exception";
  }
}

std::string causeOf(std::string_view message) {
  std::size_t colon = message.find(": ");
  // A group's name may have one too. Its ranks follow it.
  if (message.find(" in group \"") < colon) colon = message.find(": ", message.find("\" ["));
  return std::string(colon == std::string_view::npos ? message : message.substr(colon + 2));
}

std::shared_ptr<ErrorLog> ErrorLog::make() {
  auto& logs = processLocal<ErrorLogs>();
  const MutexLock lock(logs.mutex);
  std::erase_if(logs.all, [](const std::shared_ptr<ErrorLog>& log) {
    return log.use_count() == 1 && !log->unseen();
  });
  return logs.all.emplace_back(new ErrorLog);
}

void ErrorLog::noteRaised(const std::string& cause, Reach reach) {
  for (const std::shared_ptr<ErrorLog>& shared : allErrorLogs()) {
    ErrorLog& log = *shared;
    const MutexLock lock(log.mutex_);
    if (reach == Reach::kCall) {
      log.errors_.erase(cause);
    } else if (reach == Reach::kProcess || log.errors_.contains(cause)) {
      ++log.errors_[cause].timesRaised;
    }
  }
}

void ErrorLog::noteEscaped(const std::string& message) {
  for (const std::shared_ptr<ErrorLog>& shared : allErrorLogs()) {
    ErrorLog& log = *shared;
    const MutexLock lock(log.mutex_);
    for (auto& [cause, record] : log.errors_) {
      if (record.timesRaised > 0 && message.find(cause) != std::string::npos) --record.timesRaised;
    }
  }
}

std::exception_ptr ErrorLog::quotedIn(const std::string& message) {
  for (const std::shared_ptr<ErrorLog>& shared : allErrorLogs()) {
    ErrorLog& log = *shared;
    const MutexLock lock(log.mutex_);
    for (const auto& [cause, record] : log.errors_) {
      if (record.first && message.find(cause) != std::string::npos) return record.first;
    }
  }
  return nullptr;
}

std::exception_ptr ErrorLog::anyUnseen() {
  for (const std::shared_ptr<ErrorLog>& log : allErrorLogs()) {
    if (std::exception_ptr error = log->unseen()) return error;
  }
  return nullptr;
}

void ErrorLog::ignoreAll() {
  for (const std::shared_ptr<ErrorLog>& log : allErrorLogs()) log->ignore();
}

void ErrorLog::record(const std::exception_ptr& error) {
  const std::string cause = causeOf(messageOf(error));
  const MutexLock lock(mutex_);
  std::exception_ptr& first = errors_[cause].first;
  if (!first) first = error;
}

std::exception_ptr ErrorLog::unseen() {
  const MutexLock lock(mutex_);
  for (const auto& [cause, record] : errors_) {
    if (record.first && record.timesRaised == 0 && !isIgnored_) return record.first;
  }
  return nullptr;
}

}  // namespace wigwag::python::interpreter
