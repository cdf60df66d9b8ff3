#include "python/jax/status.h"

namespace wigwag::jax {

std::string& lastError() {
  thread_local std::string message;
  return message;
}

}  // namespace wigwag::jax
