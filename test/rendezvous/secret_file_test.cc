#include "rendezvous/stores/secret_file.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <barrier>
#include <filesystem>
#include <fstream>

#include "test/rendezvous/fixtures.h"
#include "test/support/ranks.h"

namespace wigwag::test {
namespace {

using detail::stores::readSecretFile;
using std::filesystem::perms;
using testing::AllOf;
using testing::HasSubstr;

class SecretFile : public testing::Test {
 protected:
  SecretFile() { moveHomeTo(scratch_.path() + "/home"); }
  ~SecretFile() override { environ = originalEnvironment_; }

  void moveHomeTo(const std::string& home) {
    mkdir(home.c_str(), 0700);
    path_ = home + "/.config/wigwag/secret";
    variable_ = "HOME=" + home;
    environment_[0] = variable_.data();
    environ = environment_;
  }

  void write(const std::string& text, perms permissions = perms::owner_read) const {
    std::filesystem::create_directories(path_.parent_path());
    std::filesystem::remove(path_);
    std::ofstream(path_) << text;
    std::filesystem::permissions(path_, permissions);
  }

  static std::string error() { return setupErrorOf(readSecretFile).what(); }

  const ScratchDirectory scratch_;
  std::filesystem::path path_;

 private:
  char** const originalEnvironment_ = environ;
  std::string variable_;
  char* environment_[2] = {};
};

TEST_F(SecretFile, IsMadeAtFirstUseForItsOwnerAlone) {
  const mode_t usualMask = umask(0);
  const std::string secret = readSecretFile();
  umask(usualMask);
  EXPECT_THAT(secret, testing::MatchesRegex("[0-9a-f]{64}"));
  EXPECT_EQ(std::filesystem::status(path_).permissions(), perms::owner_read | perms::owner_write);
  EXPECT_EQ(std::filesystem::status(path_.parent_path()).permissions(), perms::owner_all);
  EXPECT_EQ(readSecretFile(), secret);
  moveHomeTo(scratch_.path() + "/other");
  EXPECT_NE(readSecretFile(), secret);
}

TEST_F(SecretFile, IsTheSameForAllWhoMakeItAtOnce) {
  constexpr int kMakers = 16;
  for (int round = 0; round < 10; ++round) {
    moveHomeTo(scratch_.path() + "/" + std::to_string(round));
    std::vector<std::string> secrets(kMakers);
    std::barrier start(kMakers);
    runThreads(kMakers, [&](int index) {
      start.arrive_and_wait();
      secrets[index] = readSecretFile();
    });
    EXPECT_THAT(secrets, testing::Each(readSecretFile()));
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(path_.parent_path()), {}), 1);
  }
}

TEST_F(SecretFile, MayBeWrittenByTheUser) {
  write(" Open Sesame\n");
  EXPECT_EQ(readSecretFile(), "Open Sesame");
}

TEST_F(SecretFile, IsRefusedIfItKeepsNobodyOut) {
  write("\n");
  EXPECT_THAT(error(), AllOf(HasSubstr(path_), HasSubstr("is empty")));
  write(std::string(2000, 'x'));
  EXPECT_THAT(error(), HasSubstr("over 1024 bytes"));
  for (const perms more : {perms::group_read, perms::others_write}) {
    write("sesame", perms::owner_read | more);
    EXPECT_THAT(error(), HasSubstr("chmod 600"));
  }
}

TEST_F(SecretFile, MustBelongToTheUserOrToTheOwnerOfTheHome) {
  write("sesame");
  if (chown(path_.c_str(), 4711, 4711) != 0) GTEST_SKIP() << "this user may not give files away";
  EXPECT_THAT(error(), HasSubstr("belongs to another user"));
  ASSERT_EQ(chown((scratch_.path() + "/home").c_str(), 4711, 4711), 0);
  EXPECT_EQ(readSecretFile(), "sesame");
}

TEST_F(SecretFile, IsNotMadeWithoutAHome) {
  moveHomeTo(scratch_.path() + "/no/home");
  EXPECT_THAT(error(), AllOf(HasSubstr(path_), HasSubstr("cannot be made (No such file")));
  EXPECT_FALSE(std::filesystem::exists(scratch_.path() + "/no"));
}

}  // namespace
}  // namespace wigwag::test
