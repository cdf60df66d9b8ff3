#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace wigwag::detail::launch {

// What tells a job from others that use the same address: a few fields, each with a name and a
// value. Two processes belong to different jobs if one field has different values in them. A field
// that only one of them has proves nothing, since ssh or a container may have dropped its variable.
//
// It is sent as it lies in memory, and any bytes make a valid one. It guards against accidents;
// WIGWAG_SECRET guards against intruders.
class JobIdentity {
 public:
  // The identity of a store that no launcher's variables describe, such as a TcpStore.
  JobIdentity() = default;

  // `launcher` says what gave the ranks their numbers. Jobs of different launchers always differ.
  explicit JobIdentity(std::string_view launcher);

  // Ignores an empty value. A long or unprintable one is replaced by its digest.
  void add(std::string_view name, std::string_view value);
  // Takes the fields of `other`, but not its launcher.
  void addFieldsOf(const JobIdentity& other);

  // Whether there is anything to tell this job from others of the same launcher.
  bool hasFields() const;
  bool differsFrom(const JobIdentity& other) const;

  // Such as "srun, SLURM_JOB_ID=7, SLURM_STEP_ID=0".
  std::string describe() const;

  // The constructor turns this back into the identity. Empty for the default one.
  std::string_view text() const;

 private:
  void append(std::string_view more);

  // The launcher, and then a line "name=value" for each field. Padded with zeros.
  std::array<char, 1024> text_{};
};

}  // namespace wigwag::detail::launch
