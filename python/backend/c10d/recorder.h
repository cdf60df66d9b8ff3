#pragma once

// Puts calls into torch's flight recorder, the one that Gloo's go to.
//
// torch's own way of adding an entry takes a stack trace and allocates, which costs more than a
// small collective. Filling the recorder only for a dump would miss those of torch's debug server,
// which tell nobody. So this overwrites the oldest entry of torch's ring in place.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "python/backend/c10d/setup.h"

namespace wigwag::python {

// A call as torch's analyser knows it. One with no name is not recorded.
struct CallSummary {
  std::string_view name{};
  at::TensorList inputs{};
  at::TensorList outputs{};
};

// Stands for a call's entry, if it has one. A call that fails stays "scheduled", as with Gloo.
struct RecordedCall {
  // It takes no GIL and does not call CUDA, so the library's threads may call it.
  void complete() const;
  // For a call on a stream. A dump queries `end`.
  void completeWith(c10::Event end) const;

  std::optional<std::size_t> slot{};
  std::size_t id = 0;
  std::size_t epoch = 0;
};

// One group's part of the recorder, whose mutex guards it.
class GroupRecorder {
 public:
  // Nothing is recorded until this has been given a name.
  void identify(const GroupIdentity& identity, int rank, int size);

  RecordedCall begin(const CallSummary& call, bool isMessage, std::uint64_t sequence,
                     std::chrono::milliseconds timeout);

 private:
  std::optional<std::size_t> id_;
  std::tuple<std::string, std::string> names_;
  std::size_t calls_ = 0;
  std::size_t messages_ = 0;
};

}  // namespace wigwag::python
