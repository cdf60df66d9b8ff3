#include "test/system/network/lab.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace wigwag::test {
namespace {

using detail::os::FileDescriptor;
using detail::os::throwSystemError;

constexpr unsigned kSecondsToLive = 300;

FileDescriptor currentNamespace() {
  return FileDescriptor::open("cannot open the network namespace", [] {
    return open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
  });
}

// An ordinary user gets the privilege inside a user namespace, where the system allows those.
bool leaveTheRealNetwork() {
  if (unshare(CLONE_NEWNET) == 0) return true;
  const std::string user = fmt::format("0 {} 1", geteuid());
  const std::string group = fmt::format("0 {} 1", getegid());
  if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) return false;
  return (std::ofstream("/proc/self/setgroups") << "deny" << std::flush) &&
         (std::ofstream("/proc/self/uid_map") << user << std::flush) &&
         (std::ofstream("/proc/self/gid_map") << group << std::flush);
}

void bringUp(const Host& one, const Host& other, const std::string& name,
             const std::string& prefix) {
  for (int number = 1; const Host* host : {&one, &other}) {
    host->run(fmt::format("ip link set {0} up; ip address add {1}.{2}/24 dev {0}", name, prefix,
                          number++));
  }
  for (const Host* host : {&one, &other}) host->awaitCarrier(name);
}

}  // namespace

// The end for writing is no FileDescriptor, since a forked child loses those.
int Process::openPipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throwSystemError("pipe");
  output_ = FileDescriptor::tryOpen([&] { return ends[0]; });
  return ends[1];
}

Process::Process(const std::function<void()>& body) {
  const int writeEnd = openPipe();
  std::fflush(nullptr);
  pid_ = fork();
  if (pid_ != 0) {
    close(writeEnd);
    if (pid_ < 0) throwSystemError("fork");
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kSecondsToLive);
  dup2(writeEnd, STDOUT_FILENO);
  dup2(writeEnd, STDERR_FILENO);
  try {
    body();
  } catch (const std::exception& error) {
    std::fputs(error.what(), stdout);
  }
  std::fflush(nullptr);
  _exit(0);
}

// A forked child of a process with threads must not allocate: GCC's AddressSanitizer may have left
// its heap locked.
Process::Process(std::vector<std::string> command) {
  const int writeEnd = openPipe();
  command.insert(command.begin(), {"timeout", "-sKILL", std::to_string(kSecondsToLive)});
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_adddup2(&actions, writeEnd, stream);
  const int error = posix_spawnp(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(writeEnd);
  if (error != 0) throw std::system_error(error, std::generic_category(), "posix_spawn");
}

Process::~Process() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::string Process::finish() {
  std::string text;
  std::array<char, 4096> buffer{};
  for (ssize_t size = 0; (size = read(output_.get(), buffer.data(), buffer.size())) > 0;) {
    text.append(buffer.data(), static_cast<std::size_t>(size));
  }
  int status = 0;
  waitpid(std::exchange(pid_, -1), &status, 0);
  return status == 0 ? text : fmt::format("{}[status {:#x}]", text, status);
}

Host::Host() {
  const FileDescriptor home = currentNamespace();
  if (unshare(CLONE_NEWNET) != 0) throwSystemError("cannot make a network namespace");
  namespace_ = currentNamespace();
  setns(home.get(), CLONE_NEWNET);
  run("ip link set lo up");
}

// By its path in the test's own process, since a forked child loses the descriptor.
std::string Host::path() const { return fmt::format("/proc/{}/fd/{}", owner_, namespace_.get()); }

void Host::enter() const {
  const auto there = FileDescriptor::open("cannot find a network namespace", [&] {
    return open(path().c_str(), O_RDONLY | O_CLOEXEC);
  });
  if (setns(there.get(), CLONE_NEWNET) != 0) throwSystemError("cannot enter a network namespace");
}

std::string Host::run(const std::string& script) const {
  const std::string full = "PATH=$PATH:/usr/sbin:/sbin\n" + script + "\necho -n done";
  std::string output =
      Process(std::vector<std::string>{"nsenter", "--net=" + path(), "sh", "-ec", full}).finish();
  if (!output.ends_with("done")) throw std::runtime_error(script + "\n" + output);
  output.resize(output.size() - 4);
  return output;
}

void Host::filter(const std::string& rule, const std::string& table) const {
  run(fmt::format(
      "nft 'add table ip {0}; add chain ip {0} in {{ type filter hook input priority 0; }}; "
      "add rule ip {0} in {1}'",
      table, rule));
}

void Host::awaitCarrier(const std::string& interface) const {
  run(fmt::format("until ip link show {} | grep -q 'state UP'; do sleep 0.1; done", interface));
}

std::string firewall(const std::string& rules) {
  return "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; "
         "policy drop; }; add rule inet wall in iif lo accept; "
         "add rule inet wall in ct state established accept; " +
         rules + "'";
}

void Lab::SetUp() {
  static const bool isIsolated = leaveTheRealNetwork();
  if (!isIsolated) GTEST_SKIP() << "this user may not make network namespaces";
  try {
    switch_ = std::make_unique<Host>();
    switch_->run(
        "ip link add switch up type bridge mcast_snooping 0; ip link add type veth\n"
        "ip link add link veth0 type macvlan\n"
        "nft add table inet probe");
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << "this needs iproute2, nftables, and a kernel with veth and macvlan: "
                 << error.what();
  }
}

void Lab::addCable(const Host& one, const Host& other, const std::string& name,
                   const std::string& prefix) {
  one.run(fmt::format("ip link add {0} type veth peer name {0} netns {1}", name, other.path()));
  bringUp(one, other, name, prefix);
}

// A macvlan reports the speed of the interface below it, and is believed where a veth is not. The
// veth must not answer ARP for it.
void Lab::addSlowCable(const Host& one, const Host& other, const std::string& name,
                       const std::string& prefix) {
  one.run(fmt::format("ip link add wire-{0} type veth peer name wire-{0} netns {1}", name,
                      other.path()));
  for (const Host* host : {&one, &other}) {
    host->run(fmt::format(
        "ip link set wire-{0} up arp off; ip link add link wire-{0} name {0} type macvlan", name));
  }
  bringUp(one, other, name, prefix);
}

Host Lab::addHost(const std::vector<std::string>& addresses, const std::string& before) {
  Host host;
  if (!before.empty()) host.run(before);
  switch_->run(fmt::format("ip link add port{} up master switch type veth peer name eth0 netns {}",
                           ports_++, host.path()));
  std::string script = "ip link set eth0 up";
  for (const std::string& address : addresses) {
    const bool isV6 = address.find(':') != std::string::npos;
    script += fmt::format("\nip address add {} dev eth0 {}", address, isV6 ? "nodad" : "");
  }
  host.run(script);
  return host;
}

}  // namespace wigwag::test
