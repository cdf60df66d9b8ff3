#include "communicator/call/signature.h"

#include <fmt/core.h>

#include "core/call_labels.h"
#include "core/names.h"

namespace wigwag::detail::call {

std::string_view Signature::name() const {
  return label.type == kSparseCallLabel.type ? "sparse allreduce" : nameOf(collective);
}

std::string Signature::describe() const {
  if (form == Form::kSetUp) return "set-up";
  if (label == kGpuCallLabel) return "a collective on GPU arrays";
  if (form == Form::kSplit) return "split";
  if (form == Form::kGrow) return fmt::format("grow by {}", shape);
  std::string text(name());
  const std::string origin =
      label.origin != 0 ? fmt::format(" from callback {:08x}", label.origin) : "";
  const CollectiveTraits traits = traitsOf(collective);
  if (!traits.movesData() || label.type == kSparseCallLabel.type) return text + origin;
  text += traits.hasOwnCounts ? fmt::format(" of {}", nameOf(type))
                              : fmt::format(" of {} {}", count, nameOf(type));
  if (label.type != 0) text += fmt::format(" (type {})", label.type);
  if (reduces(collective)) text += fmt::format(" with {}", nameOf(op));
  if (hasRoot(collective)) text += fmt::format(", root {}", root);
  if (shape != 0) {
    const char* what = form == Form::kUneven  ? "uneven parts"
                       : form == Form::kBatch ? "batch"
                                              : "element size or replicas";
    text += fmt::format(" ({}, hash {:06x})", what, shape & 0xffffff);
  }
  return text + origin;
}

}  // namespace wigwag::detail::call
