#pragma once

#include <wigwag/export.h>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace wigwag {

/// The base of all errors of the library. Its message names a rank at fault as "rank 2", which is
/// that rank's `Communicator::globalRank`.
class WIGWAG_API Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), ranks_(std::move(ranks)) {}

  /// The ranks at fault, as ranks of the group, in ascending order. Empty when no rank is to blame.
  const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

/// A call or an option was refused before anything was sent. The communicator stays usable.
class WIGWAG_API ArgumentError : public Error {
 public:
  using Error::Error;
};

/// The ranks could not form a communicator: one is missing, duplicated or set up differently.
class WIGWAG_API SetupError : public Error {
 public:
  using Error::Error;
};

/// A rank that the call needs has died, has left, or cannot be reached.
class WIGWAG_API PeerError : public Error {
 public:
  using Error::Error;
};

/// Nothing moved for the length of the timeout.
class WIGWAG_API TimeoutError : public Error {
 public:
  using Error::Error;
};

/// The ranks disagree on the collective, count, type, operation or root of a call.
class WIGWAG_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank called `abort`, was interrupted, or could not carry on with a call.
class WIGWAG_API AbortError : public Error {
 public:
  using Error::Error;
};

/// Memory, descriptors or another resource ran out. The message names the limit.
class WIGWAG_API ResourceError : public Error {
 public:
  using Error::Error;
};

}  // namespace wigwag
