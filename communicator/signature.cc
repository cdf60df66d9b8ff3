#include "communicator/signature.h"

#include <fmt/core.h>

#include "core/names.h"

namespace wigwag::detail {

std::string Signature::describe() const {
  if (form == Form::kSplit) return "split";
  std::string text(nameOf(collective));
  if (collective == Collective::kBarrier) return text;
  if (collective == Collective::kAlltoallv) {
    text += fmt::format(" of {}", nameOf(type));
  } else {
    text += fmt::format(" of {} {}", count, nameOf(type));
  }
  if (reduces(collective)) text += fmt::format(" with {}", nameOf(op));
  if (hasRoot(collective)) text += fmt::format(", root {}", root);
  if (shape != 0) {
    const char* what = form == Form::kUneven  ? "uneven parts"
                       : form == Form::kBatch ? "batch"
                                              : "element size or replicas";
    text += fmt::format(" ({}, hash {:06x})", what, shape & 0xffffff);
  }
  return text;
}

}  // namespace wigwag::detail
