// Takes the place of resp.cc in a build without hiredis.

#include <wigwag/error.h>

#include "rendezvous/resp.h"

namespace wigwag::detail {
namespace {

[[noreturn]] void refuse() {
  throw SetupError(
      "RedisStore needs hiredis, which this build lacks: install libhiredis-dev and build again");
}

}  // namespace

void requireHiredis() { refuse(); }

std::string formatRedisCommand(std::initializer_list<std::string_view> /*words*/) { refuse(); }

RedisReply readRedisReply(const std::function<std::string()>& /*moreBytes*/) { refuse(); }

}  // namespace wigwag::detail
