#include "rendezvous/stores/resp.h"

#include <fmt/core.h>
#include <hiredis/hiredis.h>
#include <wigwag/error.h>

#include <memory>
#include <new>
#include <vector>

#include "core/os/dynamic_library.h"
#include "rendezvous/stores/store_connection.h"
#include "rendezvous/stores/store_limits.h"

#define WIGWAG_SPELL(token) #token
#define WIGWAG_SPELL_VALUE(macro) WIGWAG_SPELL(macro)

namespace wigwag::detail::stores {
namespace {

// The layout of a reply differs between versions, so it must be the version of the headers.
constexpr const char* kLibrary = "libhiredis.so." WIGWAG_SPELL_VALUE(HIREDIS_SONAME);

struct Hiredis {
  Hiredis() {
    if (library.error().empty()) return;
    throw SetupError(
        fmt::format("RedisStore needs {}, which cannot be loaded: install hiredis", kLibrary));
  }

  os::DynamicLibrary library{std::vector<std::string>{kLibrary}};
  WIGWAG_DYNAMIC_FUNCTION(library, redisFormatCommandArgv);
  WIGWAG_DYNAMIC_FUNCTION(library, redisFreeCommand);
  WIGWAG_DYNAMIC_FUNCTION(library, redisReaderCreate);
  WIGWAG_DYNAMIC_FUNCTION(library, redisReaderFree);
  WIGWAG_DYNAMIC_FUNCTION(library, redisReaderFeed);
  WIGWAG_DYNAMIC_FUNCTION(library, redisReaderGetReply);
  WIGWAG_DYNAMIC_FUNCTION(library, freeReplyObject);
};

const Hiredis& hiredis() {
  static const Hiredis instance;
  return instance;
}

template <class T>
using Owner = std::unique_ptr<T, void (*)(T*)>;

}  // namespace

void requireHiredis() { hiredis(); }

std::string formatRedisCommand(std::initializer_list<std::string_view> words) {
  std::vector<const char*> starts;
  std::vector<std::size_t> lengths;
  for (const std::string_view word : words) {
    starts.push_back(word.data());
    lengths.push_back(word.size());
  }
  char* command = nullptr;
  const auto length = hiredis().redisFormatCommandArgv(&command, static_cast<int>(words.size()),
                                                       starts.data(), lengths.data());
  if (length < 0) throw std::bad_alloc();
  const Owner<char> owner(command, hiredis().redisFreeCommand);
  return {command, static_cast<std::size_t>(length)};
}

RedisReply readRedisReply(const std::function<std::string()>& moreBytes) {
  const Owner<redisReader> reader(hiredis().redisReaderCreate(), hiredis().redisReaderFree);
  if (!reader) throw std::bad_alloc();

  void* parsed = nullptr;
  for (std::size_t total = 0; parsed == nullptr;) {
    const std::string bytes = moreBytes();
    // Arrays are refused, since hiredis allocates for whatever length they claim.
    const bool expected = total > 0 || bytes[0] == '+' || bytes[0] == '-' || bytes[0] == '$';
    total += bytes.size();
    if (!expected || total > kMaxValueBytes + 64 ||
        hiredis().redisReaderFeed(reader.get(), bytes.data(), bytes.size()) != REDIS_OK ||
        hiredis().redisReaderGetReply(reader.get(), &parsed) != REDIS_OK) {
      throw StoreUnreachable("its reply is malformed or too long");
    }
  }
  const Owner<void> owner(parsed, hiredis().freeReplyObject);
  const auto* reply = static_cast<const redisReply*>(parsed);
  if (reply->type == REDIS_REPLY_NIL) return {};
  return {reply->type == REDIS_REPLY_ERROR ? RedisReply::Kind::kError : RedisReply::Kind::kText,
          std::string(reply->str, reply->len)};
}

}  // namespace wigwag::detail::stores
