#pragma once

#include <wigwag/export.h>

#include <cstdint>

namespace wigwag {

/// Facts about a call that a framework knows and the library does not. Ranks compare it as they
/// compare counts, so calls that differ only in their labels end in a `MismatchError`.
struct CallLabel {
  /// Tells apart the types that all travel as `DataType::kOpaque`. Messages carry it too.
  std::uint32_t type = 0;

  /// Which callback makes a collective, where ranks may run their callbacks in different orders.
  std::uint32_t origin = 0;

  /// The label of the calls that this thread starts now. All zeros outside a `ScopedCallLabel`.
  WIGWAG_API static CallLabel current() noexcept;

  friend bool operator==(CallLabel, CallLabel) = default;
};

/// Gives a label to the calls that this thread starts while the object lives.
class WIGWAG_API ScopedCallLabel {
 public:
  explicit ScopedCallLabel(CallLabel label) noexcept;
  ScopedCallLabel(const ScopedCallLabel&) = delete;
  ScopedCallLabel& operator=(const ScopedCallLabel&) = delete;
  ~ScopedCallLabel();

 private:
  CallLabel outer_;
};

}  // namespace wigwag
