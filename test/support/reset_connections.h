#pragma once

#include <functional>

namespace wigwag::test {

// Resets those of this process's loopback TCP connections that `isChosen` picks.
void resetConnections(const std::function<bool()>& isChosen);

}  // namespace wigwag::test
