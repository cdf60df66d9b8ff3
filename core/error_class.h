#pragma once

#include <wigwag/error.h>

namespace wigwag::detail {

// The name of its public class, which Python's exception has too.
inline const char* classNameOf(const Error& error) {
  if (dynamic_cast<const ArgumentError*>(&error) != nullptr) return "ArgumentError";
  if (dynamic_cast<const SetupError*>(&error) != nullptr) return "SetupError";
  if (dynamic_cast<const PeerError*>(&error) != nullptr) return "PeerError";
  if (dynamic_cast<const TimeoutError*>(&error) != nullptr) return "TimeoutError";
  if (dynamic_cast<const MismatchError*>(&error) != nullptr) return "MismatchError";
  if (dynamic_cast<const AbortError*>(&error) != nullptr) return "AbortError";
  if (dynamic_cast<const ResourceError*>(&error) != nullptr) return "ResourceError";
  return "Error";
}

}  // namespace wigwag::detail
