#include "communicator/fault/failure.h"

#include <fmt/core.h>
#include <wigwag/error.h>

namespace wigwag::detail::fault {

std::exception_ptr Failure::toError(std::string_view where) const {
  const std::string message = fmt::format("{}: {}", where, cause);
  switch (kind) {
    case Kind::kDeath:
    case Kind::kLeft:
    case Kind::kPeer:
    case Kind::kLink:
      return std::make_exception_ptr(PeerError(message, ranks));
    case Kind::kTimeout:
      return std::make_exception_ptr(TimeoutError(message, ranks));
    case Kind::kMismatch:
      return std::make_exception_ptr(MismatchError(message, ranks));
    case Kind::kResource:
      return std::make_exception_ptr(ResourceError(message, ranks));
    case Kind::kAbort:
      break;
  }
  return std::make_exception_ptr(AbortError(message, ranks));
}

void Failure::write(WireWriter& writer) const {
  writeRanks(writer.put(kind), ranks);
  writeRanks(writer.putString(cause).put(firstFailedCall), overdue);
}

Failure Failure::read(WireReader& reader) {
  return {reader.get<Kind>(), readRanks(reader), reader.getString(), reader.get<std::uint64_t>(),
          readRanks(reader)};
}

void writeRanks(WireWriter& writer, const std::vector<int>& ranks) {
  writer.put(static_cast<std::uint32_t>(ranks.size()));
  for (const int rank : ranks) writer.put(rank);
}

std::vector<int> readRanks(WireReader& reader) {
  std::vector<int> ranks;
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left)
    ranks.push_back(reader.get<int>());
  return ranks;
}

std::string textOf(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::bad_alloc&) {
    return "out of memory. Check ulimit -v and the container's memory limit.";
  } catch (const std::exception& known) {
    return known.what();
  } catch (...) {
    return "an exception of unknown type";
  }
}

}  // namespace wigwag::detail::fault
