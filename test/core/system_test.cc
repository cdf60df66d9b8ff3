#include "core/os/system.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wigwag/version.h>

#include <cerrno>
#include <csignal>

#include "core/clock.h"
#include "core/os/dynamic_library.h"
#include "core/os/file_descriptor.h"
#include "core/os/shared_memory.h"
#include "core/wire.h"
#include "test/core/children.h"

namespace wigwag::detail {
namespace {

using test::holdsInChild;
using testing::HasSubstr;
using testing::ThrowsMessage;

os::FileDescriptor openNull() {
  return os::FileDescriptor::open("null", [] { return ::open("/dev/null", O_RDONLY | O_CLOEXEC); });
}

bool isOpen(int descriptor) { return fcntl(descriptor, F_GETFD) != -1; }

bool isMapped(void* page) { return msync(page, 1, MS_ASYNC) == 0; }

class LoweredLimit {
 public:
  LoweredLimit(int resource, rlim_t value) : resource_(resource) {
    getrlimit(resource_, &original_);
    const rlimit lowered{value, original_.rlim_max};
    setrlimit(resource_, &lowered);
  }
  ~LoweredLimit() { setrlimit(resource_, &original_); }

 private:
  int resource_;
  rlimit original_{};
};

// The message of the ResourceError that `body` throws under a lower limit. It is read only after
// the limit is back, since the sanitizers need descriptors of their own.
std::string resourceErrorUnder(int resource, rlim_t value, const std::function<void()>& body) {
  try {
    const LoweredLimit limit(resource, value);
    body();
  } catch (const ResourceError& error) {
    return error.what();
  }
  return "no error";
}

TEST(FileDescriptor, ClosesOnceWhenItsLastOwnerLetsGo) {
  os::FileDescriptor first = openNull();
  const int number = first.get();
  os::FileDescriptor second = std::move(first);
  first = {};
  EXPECT_TRUE(isOpen(number));
  second = openNull();
  EXPECT_FALSE(isOpen(number));
}

TEST(FileDescriptor, KeepsErrnoWhenOpeningFails) {
  const auto missing = [] { return ::open("/dev/null/missing", O_RDONLY | O_CLOEXEC); };
  EXPECT_FALSE(os::FileDescriptor::tryOpen(missing));
  EXPECT_EQ(errno, ENOTDIR);
  EXPECT_THAT([&] { os::FileDescriptor::open("the file", missing); },
              ThrowsMessage<Error>(HasSubstr("the file: Not a directory")));
}

TEST(FileDescriptor, NamesTheLimitOnOpenFiles) {
  EXPECT_THAT(resourceErrorUnder(RLIMIT_NOFILE, 3, openNull),
              HasSubstr("is 3; raise it with ulimit -n"));
}

TEST(FileDescriptor, IsNotKeptOpenByAForkedChild) {
  int ends[2];
  os::FileDescriptor owned = os::FileDescriptor::open("socketpair", [&] {
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? ends[0] : -1;
  });
  const pid_t child = fork();
  if (child == 0) {
    raise(SIGSTOP);
    _exit(0);
  }
  ASSERT_EQ(waitpid(child, nullptr, WUNTRACED), child);
  owned = {};
  char byte = 0;
  EXPECT_EQ(recv(ends[1], &byte, 1, MSG_DONTWAIT), 0) << "the peer should see the end of the file";
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  close(ends[1]);
}

TEST(FileDescriptor, KeepsItsNumberInAChildSoThatClosingHarmsNoOther) {
  os::FileDescriptor inherited[] = {openNull(), openNull(), openNull()};
  const unsigned generation = os::forkGeneration();
  EXPECT_TRUE(holdsInChild([&] {
    const os::FileDescriptor fresh = openNull();
    for (os::FileDescriptor& file : inherited) file = {};
    return isOpen(fresh.get()) && os::forkGeneration() != generation;
  }));
  EXPECT_EQ(os::forkGeneration(), generation);
}

TEST(SharedMemory, StartsAsZerosAndIsSharedAfterItsFileIsClosed) {
  os::FileDescriptor file = os::SharedMemory::createFile(10000);
  const os::SharedMemory one(file);
  const os::SharedMemory other(file);
  file = {};
  ASSERT_EQ(other.size(), 10000U);
  EXPECT_EQ(std::count(other.data(), other.data() + 10000, std::byte{0}), 10000);
  one.data()[9999] = std::byte{7};
  EXPECT_EQ(other.data()[9999], std::byte{7});
}

TEST(SharedMemory, CannotBeShrunkUnderAPeer) {
  const os::FileDescriptor file = os::SharedMemory::createFile(8192);
  EXPECT_EQ(ftruncate(file.get(), 0), -1);
}

TEST(SharedMemory, IsUnmappedByItsLastOwnerAndAbsentFromAChild) {
  os::SharedMemory first(os::SharedMemory::createFile(4096));
  std::byte* const data = first.data();
  os::SharedMemory second = std::move(first);
  first = {};
  EXPECT_TRUE(isMapped(data));
  EXPECT_TRUE(holdsInChild([&] { return !isMapped(data); }));
  second = {};
  EXPECT_FALSE(isMapped(data));
}

TEST(SharedMemory, ThrowsRatherThanTakeASignalAtTheLimitOnFileSize) {
  EXPECT_THAT(resourceErrorUnder(RLIMIT_FSIZE, 4096, [] { os::SharedMemory::createFile(8192); }),
              HasSubstr("ulimit -f"));
}

TEST(Wire, ReadsBackWhatWasWrittenAndRefusesEveryShorterMessage) {
  const std::string text("a\0b", 3);
  const std::string message = WireWriter().put('x').putString(text).put(2.5).bytes();
  const auto readAll = [&](std::string_view bytes) {
    WireReader reader(bytes);
    EXPECT_EQ(reader.get<char>(), 'x');
    EXPECT_EQ(reader.getString(), text);
    EXPECT_FALSE(reader.atEnd() && bytes == message);
    EXPECT_EQ(reader.get<double>(), 2.5);
    EXPECT_TRUE(reader.atEnd());
  };
  readAll(message);
  for (std::size_t length = 0; length < message.size(); ++length) {
    EXPECT_THROW(readAll(message.substr(0, length)), Error) << length;
  }
}

TEST(Wire, DoesNotBelieveAHugeLength) {
  const std::string message = WireWriter().put(~std::uint32_t{0}).put('x').bytes();
  EXPECT_THROW(WireReader(message).getString(), Error);
}

TEST(Thread, TakesNoSignalsAndLeavesItsCreatorsMaskAlone) {
  const auto blocksInterrupt = [] {
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, nullptr, &mask);
    return sigismember(&mask, SIGINT) == 1;
  };
  const bool before = blocksInterrupt();
  os::startThread("test", [&] { EXPECT_TRUE(blocksInterrupt()); }).join();
  EXPECT_EQ(blocksInterrupt(), before);
}

TEST(DynamicLibrary, LoadsTheFirstFileThatItCan) {
  os::DynamicLibrary library(std::vector<std::string>{"libwigwag-missing.so", "libm.so.6"});
  ASSERT_TRUE(library.isLoaded());
  auto* const cubeRoot = library.require<double(double)>("cbrt");
  ASSERT_NE(cubeRoot, nullptr);
  EXPECT_EQ(cubeRoot(8), 2);
  EXPECT_EQ(library.error(), "");
}

TEST(DynamicLibrary, ReportsTheFirstRequiredFunctionThatIsMissing) {
  os::DynamicLibrary library(std::vector<std::string>{"libm.so.6"});
  EXPECT_EQ(library.find<void()>("wigwagOptional"), nullptr);
  EXPECT_EQ(library.error(), "");
  EXPECT_EQ(library.require<void()>("wigwagFirst"), nullptr);
  EXPECT_EQ(library.require<void()>("wigwagSecond"), nullptr);
  EXPECT_EQ(library.error(), "libm.so.6 is too old: it has no wigwagFirst");
}

TEST(DynamicLibrary, NamesItsFirstFileAndFindsNothingIfNoneLoads) {
  os::DynamicLibrary library(
      std::vector<std::string>{"libwigwag-missing.so.2", "libwigwag-missing.so.1"});
  EXPECT_FALSE(library.isLoaded());
  EXPECT_EQ(library.require<pid_t()>("getpid"), nullptr) << "that one is the program's";
  EXPECT_THAT(library.error(), HasSubstr("libwigwag-missing.so.2"));
}

TEST(Version, HasNumbersThatAgreeWithItsString) {
  EXPECT_EQ(
      fmt::format("{}.{}.{}", WIGWAG_VERSION_MAJOR, WIGWAG_VERSION_MINOR, WIGWAG_VERSION_PATCH),
      WIGWAG_VERSION);
  EXPECT_EQ(WIGWAG_VERSION_CODE / 10000, WIGWAG_VERSION_MAJOR);
  EXPECT_EQ(WIGWAG_VERSION_CODE / 100 % 100, WIGWAG_VERSION_MINOR);
  EXPECT_EQ(WIGWAG_VERSION_CODE % 100, WIGWAG_VERSION_PATCH);
}

TEST(Deadline, DoesNotOverflowForTheLongestWait) {
  EXPECT_GT(deadlineAfter(std::chrono::milliseconds::max()), Clock::now() + std::chrono::hours(24));
}

}  // namespace
}  // namespace wigwag::detail
