#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/os/file_descriptor.h"

namespace wigwag::detail::stores {

// How far the bytes must have gone: to where other hosts can read them, or to stable storage.
enum class Flush : std::uint8_t { kToServer, kToDisk };

// Writes a new file that only its owner may read. False, with errno set, if that fails; a part of
// the file may then be left.
bool writePrivateFile(const os::FileDescriptor& folder, const std::string& name,
                      std::string_view bytes, Flush flush);

}  // namespace wigwag::detail::stores
