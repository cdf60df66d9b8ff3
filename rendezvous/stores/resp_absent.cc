// Takes the place of resp.cc in a build without hiredis.

#include <wigwag/error.h>

#include "rendezvous/stores/resp.h"

namespace wigwag::detail::stores {
namespace {

[[noreturn]] void throwNoHiredis() {
  throw SetupError(
      "RedisStore needs hiredis, which this build lacks: install libhiredis-dev and build again");
}

}  // namespace

void requireHiredis() { throwNoHiredis(); }

std::string formatRedisCommand(std::initializer_list<std::string_view> /*words*/) {
  throwNoHiredis();
}

RedisReply readRedisReply(const std::function<std::string()>& /*moreBytes*/) { throwNoHiredis(); }

}  // namespace wigwag::detail::stores
