#pragma once

// For programs that use MPI. It is all in this header, so the library itself links no MPI.

#include <mpi.h>
#include <wigwag/communicator.h>
#include <wigwag/error.h>
#include <wigwag/options.h>

#include <climits>
#include <cstddef>
#include <string>
#include <vector>

namespace wigwag {
namespace detail {

inline void checkMpi(int result, const char* function) {
  if (result == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(result, reason, &length);
  throw SetupError(std::string("fromMpi: ") + function + " failed: " + reason);
}

inline std::vector<std::string> allgatherOverMpi(MPI_Comm comm, int size, const std::string& part) {
  const int length = static_cast<int>(part.size());
  std::vector<int> lengths(static_cast<std::size_t>(size));
  checkMpi(MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, comm), "MPI_Allgather");

  std::vector<int> offsets;
  int total = 0;
  for (const int each : lengths) {
    if (each > INT_MAX - total) throw SetupError("fromMpi: too many ranks for MPI_Allgatherv");
    offsets.push_back(total);
    total += each;
  }
  std::string all(static_cast<std::size_t>(total), '\0');
  checkMpi(MPI_Allgatherv(part.data(), length, MPI_BYTE, all.data(), lengths.data(), offsets.data(),
                          MPI_BYTE, comm),
           "MPI_Allgatherv");

  std::vector<std::string> parts;
  parts.reserve(lengths.size());
  for (std::size_t rank = 0; rank < lengths.size(); ++rank) {
    parts.emplace_back(all.data() + offsets[rank], static_cast<std::size_t>(lengths[rank]));
  }
  return parts;
}

}  // namespace detail

/// A communicator with the ranks of `comm`, on one host or many, with no address to set.
///
/// It is a collective call on `comm`, and waits for the other ranks as MPI does, with no timeout.
/// MPI is used only during the call and on its thread, so the result may outlive `MPI_Finalize`.
inline Communicator fromMpi(MPI_Comm comm, const Options& options = Options::fromEnvironment()) {
  int started = 0;
  int finished = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finished);
  if (started == 0 || finished != 0) {
    throw ArgumentError("fromMpi: call it between MPI_Init and MPI_Finalize");
  }
  if (comm == MPI_COMM_NULL) throw ArgumentError("fromMpi: the communicator is MPI_COMM_NULL");
  int twoGroups = 0;
  detail::checkMpi(MPI_Comm_test_inter(comm, &twoGroups), "MPI_Comm_test_inter");
  if (twoGroups != 0) throw ArgumentError("fromMpi: merge an inter-communicator first");

  int rank = 0;
  int size = 0;
  detail::checkMpi(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  detail::checkMpi(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  return Communicator::fromExchange(
      [&](const std::string& part) { return detail::allgatherOverMpi(comm, size, part); }, rank,
      size, options);
}

}  // namespace wigwag
