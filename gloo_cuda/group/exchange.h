#pragma once

#include <wigwag/communicator.h>

#include <functional>
#include <string>
#include <vector>

namespace wigwag::detail::gpu::group {

// Runs `step` on every rank and returns all of the results. If it throws on one rank, all throw.
std::vector<std::string> onAllRanks(Communicator& ranks, const std::function<std::string()>& step);

}  // namespace wigwag::detail::gpu::group
