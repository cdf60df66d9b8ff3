#pragma once

#include <wigwag/options.h>

#include <string>
#include <vector>

namespace wigwag::doctor {

// What this process finds around it, as an indented table.
std::string surveyHost(const Options& options);

// A line for the driver, each GPU and NCCL, or one that says why there is no GPU.
std::vector<std::string> describeGpus();

}  // namespace wigwag::doctor
