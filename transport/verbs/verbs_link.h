#pragma once

#include <memory>

#include "transport/link.h"
#include "transport/verbs/pins.h"
#include "transport/verbs/wire.h"

namespace wigwag::detail::verbs {

// A link over a wire whose rails are connected.
std::unique_ptr<Link> makeVerbsLink(std::unique_ptr<Wire> wire, const std::shared_ptr<Pins>& pins);

}  // namespace wigwag::detail::verbs
