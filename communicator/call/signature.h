#pragma once

#include <wigwag/call_label.h>
#include <wigwag/reduction.h>
#include <wigwag/types.h>

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/collective.h"
#include "core/data_type.h"
#include "core/hash.h"

namespace wigwag::detail::call {

// Which of a collective's public forms was called, where that changes what is exchanged.
enum class Form : std::uint8_t { kPlain, kUneven, kBatch, kSplit, kGrow, kSetUp };

// What all ranks must agree on in one call. Fields that a collective does not have keep these
// values.
struct Signature {
  Collective collective = Collective::kBarrier;
  Form form = Form::kPlain;
  DataType type = DataType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  std::int32_t root = 0;
  std::uint64_t count = 0;
  std::uint64_t shape = 0;  // a hash of the rest: uneven parts, an opaque element's size
  CallLabel label;

  friend bool operator==(const Signature&, const Signature&) = default;

  using Words = std::array<std::uint64_t, 4>;
  constexpr Words words() const { return std::bit_cast<Words>(*this); }

  // The word that every message and shared-memory slot of call number `sequence` carries.
  std::uint64_t stamp(std::uint64_t sequence) const {
    const Words all = words();
    return mix(mix(mix(mix(mix(0, sequence), all[0]), all[1]), all[2]), all[3]);
  }

  // "allreduce"
  std::string_view name() const;
  // "allreduce of 1024 float32 with sum"
  std::string describe() const;
};

}  // namespace wigwag::detail::call
