#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/os/file_descriptor.h"

namespace wigwag::test {

// A process that runs `body` and dies with the test. An exception's message counts as output.
class Process {
 public:
  explicit Process(const std::function<void()>& body);
  // Runs a program instead, which may outlive the test by some minutes.
  explicit Process(std::vector<std::string> command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // Waits for the end, and returns all that it printed, followed by its status if that is not 0.
  std::string finish();

 private:
  // Sets `output_`, and returns the other end.
  int openPipe();

  pid_t pid_ = -1;
  detail::os::FileDescriptor output_;
};

// A network namespace. It has no name, so it ends with this object and its last process.
class Host {
 public:
  Host();

  // Moves the calling thread there.
  void enter() const;
  // Runs a shell script there and returns its output. Throws if a command fails.
  std::string run(const std::string& script) const;
  // Has it treat what arrives by an nftables rule, until `unfilter`.
  void filter(const std::string& rule, const std::string& table = "cut") const;
  void unfilter() const { run("nft flush ruleset"); }
  // The kernel may take a second to report it.
  void awaitCarrier(const std::string& interface) const;
  // What `ip link set ... netns` takes for it.
  std::string path() const;

 private:
  pid_t owner_ = getpid();
  detail::os::FileDescriptor namespace_;
};

// A script that has a host drop all calls but those that `rules` for "inet wall in" accept.
std::string firewall(const std::string& rules);

// Hosts on one switch, with no route out. The test itself stays on a host with no cable.
// Skips the test where the privilege, iproute2 or nftables is missing.
class Lab : public testing::Test {
 protected:
  void SetUp() override;

  // A host whose eth0 is on the switch and has these addresses, such as "10.0.0.1/24". `before` is
  // a script that runs while it has only its loopback.
  Host addHost(const std::vector<std::string>& addresses, const std::string& before = "");

  // Joins two hosts directly, by an interface called `name` on each, at `prefix`.1/24 and .2/24.
  static void addCable(const Host& one, const Host& other, const std::string& name,
                       const std::string& prefix);
  // The same, but the interfaces report 10 Gbit/s. All others in the lab are of unknown speed.
  static void addSlowCable(const Host& one, const Host& other, const std::string& name,
                           const std::string& prefix);

  // The switch names its ports "port0", "port1" and so on, in the order of addHost.
  const Host& theSwitch() const { return *switch_; }

 private:
  std::unique_ptr<Host> switch_;
  int ports_ = 0;
};

}  // namespace wigwag::test
