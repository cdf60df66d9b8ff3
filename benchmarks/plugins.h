#pragma once

#include <memory>
#include <string>

#include "benchmarks/contender.h"

namespace wigwag::bench {

// Loads the plug-in for `peer`, a name or a path, on all ranks. It is looked for in `directory`, if
// that is not empty, and otherwise where this program's own plug-ins are built or installed.
std::unique_ptr<Contender> loadPeer(const std::string& peer, const std::string& directory,
                                    Communicator& world, void* stream);

}  // namespace wigwag::bench
