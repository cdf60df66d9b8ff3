#pragma once

#include <functional>

#include "benchmarks/settings.h"

namespace wigwag::bench {

// Runs `body` on this process's rank, or on the ranks that the settings ask to spawn. Returns an
// exit status: 0 if every `body` did. An exception is printed and ends the job. No spawned rank
// outlives this process.
int launch(const Settings& settings, const std::function<int(Communicator&)>& body);

}  // namespace wigwag::bench
