#include "communicator/fault/failure.h"

#include <fmt/core.h>
#include <wigwag/error.h>

namespace wigwag::detail::fault {

std::exception_ptr Failure::toError(std::string_view where) const {
  const std::string message = fmt::format("{}: {}", where, cause);
  switch (kind) {
    case Kind::kDeath:
    case Kind::kLeft:
    case Kind::kUnreachable:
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
  writer.put(kind)
      .putList(ranks)
      .putString(cause)
      .put(firstFailedCall)
      .putList(overdue)
      .putList(silent);
}

Failure Failure::read(WireReader& reader) {
  return {reader.get<Kind>(),          reader.getList<int>(), reader.getString(),
          reader.get<std::uint64_t>(), reader.getList<int>(), reader.getList<int>()};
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
