#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <functional>

namespace wigwag::test {

// Whether `condition` is true in a forked child. A child that hangs is ended by its alarm.
inline bool holdsInChild(const std::function<bool()>& condition) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(condition() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace wigwag::test
