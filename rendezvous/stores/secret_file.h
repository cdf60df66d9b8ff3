#pragma once

#include <string>

namespace wigwag::detail::stores {

// The secret of ranks that have no WIGWAG_SECRET: the text of ~/.config/wigwag/secret. Hosts that
// share the user's home folder so have the same one.
//
// Makes the file if it is not there. Any number of processes, on any hosts, may do that at once,
// and all get the same secret. Throws SetupError if it can be neither read nor made, or if it is
// not private to the user.
std::string readSecretFile();

// The sentence that ends every error about a secret that is missing or differs.
inline constexpr const char* kSecretRemedy =
    "Give all ranks the same WIGWAG_SECRET (openssl rand -hex 32 makes one), or copy "
    "~/.config/wigwag/secret from one host to the others.";

}  // namespace wigwag::detail::stores
