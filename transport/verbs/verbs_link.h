#pragma once

#include <functional>
#include <memory>
#include <string>

#include "transport/link.h"
#include "transport/verbs/pins.h"
#include "transport/verbs/wire.h"

namespace wigwag::detail::verbs {

// A link over a wire whose rails are connected. `onFailure` is told once if it breaks while the
// peer is not known to be lost.
std::unique_ptr<Link> makeVerbsLink(std::unique_ptr<Wire> wire, const std::shared_ptr<Pins>& pins,
                                    std::function<void(const std::string& why)> onFailure);

}  // namespace wigwag::detail::verbs
