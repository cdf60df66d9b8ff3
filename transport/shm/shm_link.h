#pragma once

#include <cstdint>
#include <memory>

#include "core/file_descriptor.h"
#include "transport/link.h"

namespace wigwag::detail {

enum class ShmSide : std::uint8_t { kMaker, kTaker };

// The memory of one link: a ring in each direction.
FileDescriptor createShmLinkFile();

// One end of a link through `file`. The two ends take different sides. `socket` is a connected Unix
// stream, which wakes a sleeper and tells of the other end's death.
std::unique_ptr<Link> makeShmLink(const FileDescriptor& file, ShmSide side, FileDescriptor socket);

}  // namespace wigwag::detail
