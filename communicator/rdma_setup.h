#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "communicator/context.h"
#include "transport/verbs/rdma.h"

namespace wigwag::detail {

// How the ranks of a new group agree on RDMA: they use it only if all of them can.
class RdmaSetup {
 public:
  RdmaSetup(Context& context, const Options& options) : context_(context), options_(options) {}

  // Pins the rings for the members that are new to this rank. Returns why it cannot, for all ranks
  // to `hear`, or nothing. Throws instead if RDMA is forced.
  std::string prepare(std::span<const Endpoint> members);
  void hear(int rank, const std::string& objection);
  void settle();

 private:
  Context& context_;
  const Options& options_;
  std::vector<std::uint64_t> peers_;
  Rdma::Rings rings_;
  std::string objection_;
};

}  // namespace wigwag::detail
