#pragma once

#include <sys/types.h>
#include <wigwag/error.h>
#include <wigwag/options.h>
#include <wigwag/store.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/os/file_descriptor.h"

namespace wigwag::test {

Options withTimeout(std::chrono::milliseconds timeout = std::chrono::seconds(60));

// The SetupError that `body` throws. Anything else fails the test.
SetupError setupErrorOf(const std::function<void()>& body);

// Bytes of every value, that depend on `seed` and on position.
std::string bytesOf(int seed, std::size_t count);

// A StoreExchange on the mesh of the thread that first calls it.
using Exchange = std::function<std::vector<std::string>(const std::string&)>;
Exchange allgatherThrough(std::shared_ptr<Store> store, int rank, int size, const Options& options);

// Runs `rounds` of the bootstrap's allgather, and checks that each returns every rank's own bytes.
void bootstrapAndCheck(const std::shared_ptr<Store>& store, int rank, int size, int seed = 0,
                       const Options& options = withTimeout(), int rounds = 2);

// Checks what Store promises, through two handles on one store.
void checkStoreContract(Store& one, Store& other);

// Calls `after` with each key that has been set.
class ObservedStore final : public Store {
 public:
  ObservedStore(std::shared_ptr<Store> store, std::function<void(const std::string&)> after)
      : store_(std::move(store)), after_(std::move(after)) {}

  void set(const std::string& key, const std::string& value) override {
    store_->set(key, value);
    after_(key);
  }
  std::optional<std::string> get(const std::string& key) override { return store_->get(key); }

 private:
  std::shared_ptr<Store> store_;
  std::function<void(const std::string&)> after_;
};

// A loopback port where nobody listens, kept from other programs, but free for a test's listener.
class SparePort {
 public:
  SparePort();
  operator std::uint16_t() const { return port_; }

 private:
  detail::os::FileDescriptor holder_;
  std::uint16_t port_ = 0;
};

class ScratchDirectory {
 public:
  ScratchDirectory();
  ScratchDirectory(const ScratchDirectory&) = delete;
  ScratchDirectory& operator=(const ScratchDirectory&) = delete;
  ~ScratchDirectory();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// A program that sees only PATH, HOME, the sanitizers' options and `variables` ("NAME=value"). It
// is told to stop when this object or the thread that made it ends.
class Program {
 public:
  struct Result {
    int status = 0;  // as a shell gives it
    std::string output;
  };

  explicit Program(std::vector<std::string> arguments, std::vector<std::string> variables = {});
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  pid_t pid() const { return pid_; }

  // Fails the test if the program runs for two minutes.
  Result finish();

 private:
  pid_t pid_ = -1;
  detail::os::FileDescriptor output_;
};

}  // namespace wigwag::test
