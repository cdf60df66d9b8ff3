#include "test/system/network/job.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <numeric>
#include <stdexcept>

#include "test/rendezvous/fixtures.h"

namespace wigwag::test {
namespace {

// Messages take the link between two ranks, whatever the collectives do.
void checkEveryPair(Communicator& world) {
  for (int step = 1; step < world.size(); ++step) {
    const int to = (world.rank() + step) % world.size();
    const int from = (world.rank() + world.size() - step) % world.size();
    std::array out{world.rank(), to};
    std::array in{-1, -1};
    Request sent = world.sendAsync(std::span(out), to);
    world.receive(std::span(in), from);
    sent.wait();
    require(in == std::array{from, world.rank()}, "a wrong message");
  }
}

}  // namespace

void require(bool isSo, const char* what) {
  if (!isSo) throw std::runtime_error(what);
}

void limitDescriptors(std::size_t count) {
  const rlimit limit{count, count};
  require(setrlimit(RLIMIT_NOFILE, &limit) == 0, "cannot set the limit");
}

void checkAllreduce(Communicator& group, std::size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), group.rank());
  group.allreduce(std::span(values));
  const int ranks = group.size();
  for (int at = 0; const int value : values) {
    require(value == ranks * at++ + ranks * (ranks - 1) / 2, "a wrong sum");
  }
}

std::vector<std::string> run(const Job& job) {
  const ScratchDirectory home;
  std::list<Process> processes;
  for (const Rank& rank : job.ranks) {
    Variables variables{{"RANK", std::to_string(processes.size())},
                        {"WORLD_SIZE", std::to_string(job.ranks.size())},
                        {"MASTER_ADDR", job.master},
                        {"MASTER_PORT", "29500"},
                        {"HOME", home.path()},
                        {"WIGWAG_TIMEOUT", "120"}};
    const auto local = std::ranges::count(job.ranks, rank.host, &Rank::host);
    if (local < std::ssize(job.ranks)) variables["LOCAL_WORLD_SIZE"] = std::to_string(local);
    for (const Variables& more : {job.variables, rank.variables}) {
      for (const auto& [name, value] : more) variables[name] = value;
    }
    processes.emplace_back([&] {
      rank.host->enter();
      clearenv();
      for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
      job.wrapper([&] {
        auto world = Communicator::fromEnvironment();
        checkAllreduce(world);
        if (world.size() <= 16) checkEveryPair(world);
        job.afterwards(world);
        world.barrier();
        std::fputs("ok", stdout);
      });
    });
  }
  std::vector<std::string> outputs;
  for (Process& process : processes) outputs.push_back(process.finish());
  return outputs;
}

}  // namespace wigwag::test
