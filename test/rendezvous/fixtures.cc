#include "test/rendezvous/fixtures.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "communicator/setup/mesh_neighbours.h"
#include "core/os/socket.h"
#include "core/wait.h"
#include "test/support/ranks.h"

namespace wigwag::test {

using detail::os::FileDescriptor;

Options withTimeout(std::chrono::milliseconds timeout) {
  Options options;
  options.timeout = timeout;
  return options;
}

SetupError setupErrorOf(const std::function<void()>& body) {
  try {
    body();
    ADD_FAILURE() << "no error";
  } catch (const SetupError& error) {
    return error;
  }
  return SetupError("no error");
}

std::string bytesOf(int seed, std::size_t count) {
  std::string bytes(count, '\0');
  char* const first = bytes.data();
  for (std::size_t i = 0; i < count; ++i) first[i] = static_cast<char>(seed + i * 7 + i / 251);
  return bytes;
}

Exchange allgatherThrough(std::shared_ptr<Store> store, int rank, int size,
                          const Options& options) {
  const auto connections = std::make_shared<detail::setup::MeshNeighbours>(nullptr, options);
  const auto exchange = std::make_shared<detail::setup::StoreExchange>(
      detail::setup::StoreExchange::Args{std::move(store), rank, size, options}, *connections);
  return [connections, exchange](const std::string& part) { return exchange->allgather(part); };
}

void bootstrapAndCheck(const std::shared_ptr<Store>& store, int rank, int size, int seed,
                       const Options& options, int rounds) {
  const Exchange exchange = allgatherThrough(store, rank, size, options);
  for (int round = 0; round < rounds; ++round) {
    const auto partOf = [&](int owner) {
      return bytesOf(seed * 5 + round + owner, owner * 37 % 300);
    };
    std::vector<std::string> expected;
    for (int owner = 0; owner < size; ++owner) expected.push_back(partOf(owner));
    EXPECT_EQ(exchange(partOf(rank)), expected);
  }
}

void checkStoreContract(Store& one, Store& other) {
  const std::vector<std::string> keys = {"",
                                         "a",
                                         "A",
                                         "a/b",
                                         "a.b",
                                         "a%2eb",
                                         "..",
                                         "../out",
                                         std::string("a\0b", 3),
                                         std::string(1000, 'x'),
                                         std::string(999, 'x') + 'y'};
  for (const std::string& key : keys) {
    EXPECT_EQ(other.get(key), std::nullopt) << key;
    one.set(key, bytesOf(1, 300) + key);
  }
  for (const std::string& key : keys) EXPECT_EQ(other.get(key), bytesOf(1, 300) + key) << key;

  const std::string longest = bytesOf(2, 8 << 20);
  other.set("a", longest);
  EXPECT_TRUE(one.get("a") == longest);
  EXPECT_TRUE(other.get("a") == longest);
  other.set("a", "");
  EXPECT_EQ(one.get("a"), "");

  // A reader sees some whole value, whoever else is writing.
  runThreads(4, [&](int index) {
    Store& store = index == 0 ? one : other;
    for (int i = 0; i < 25; ++i) {
      store.set("shared", bytesOf(index, 20000));
      const std::string value = store.get("shared").value();
      ASSERT_TRUE(value == bytesOf(value[0], 20000));
    }
  });
}

SparePort::SparePort()
    : holder_(FileDescriptor::open("socket",
                                   [] { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); })) {
  const auto address = detail::os::SocketAddress::loopback(AF_INET, 0);
  if (bind(holder_.get(), address.data(), address.size()) != 0)
    detail::os::throwSystemError("bind");
  const int on = 1;
  setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  port_ = detail::os::localAddress(holder_).port();
}

ScratchDirectory::ScratchDirectory() : path_(testing::TempDir() + "wigwag-test-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) detail::os::throwSystemError("mkdtemp");
}

ScratchDirectory::~ScratchDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Program::Program(std::vector<std::string> arguments, std::vector<std::string> variables) {
  for (const char* name : {"PATH", "HOME", "ASAN_OPTIONS", "LSAN_OPTIONS", "TSAN_OPTIONS"}) {
    if (const char* value = std::getenv(name)) variables.push_back(std::string(name) + "=" + value);
  }
  const auto pointersTo = [](std::vector<std::string>& strings) {
    std::vector<char*> pointers;
    for (std::string& text : strings) pointers.push_back(text.data());
    pointers.push_back(nullptr);
    return pointers;
  };
  const std::vector<char*> argv = pointersTo(arguments);
  const std::vector<char*> envp = pointersTo(variables);

  int ends[2];
  output_ =
      FileDescriptor::open("pipe", [&] { return pipe2(ends, O_CLOEXEC) == 0 ? ends[0] : -1; });
  pid_ = fork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    execvpe(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  close(ends[1]);
  if (pid_ < 0) detail::os::throwSystemError("fork");
}

Program::~Program() {
  if (pid_ < 0) return;
  kill(pid_, SIGTERM);
  kill(pid_, SIGCONT);
  waitpid(pid_, nullptr, 0);
}

Program::Result Program::finish() {
  Result result;
  const detail::Deadline deadline = detail::deadlineAfter(std::chrono::minutes(2));
  char block[4096];
  for (ssize_t got = 1; got > 0;) {
    if (!detail::os::pollUntil(output_, POLLIN, deadline)) {
      ADD_FAILURE() << "a program did not end; it printed:\n" << result.output;
      return {-1, result.output};
    }
    got = read(output_.get(), block, sizeof block);
    if (got > 0) result.output.append(block, got);
  }
  int status = 0;
  waitpid(std::exchange(pid_, -1), &status, 0);
  result.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return result;
}

}  // namespace wigwag::test
