// Measures what many pending calls, many idle groups and messages between all pairs cost.
//
//   cost_growth collectives|receives|sends|groups|pairs RANKS COUNT
//
// Each figure is the mean of the ranks, which are processes. The WIGWAG_* variables apply.

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wigwag/wigwag.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace wigwag::bench {
namespace {

// Returns the groups that must still be open when memory is measured.
using Case = std::function<std::vector<Communicator>(Communicator& world, int count)>;

void require(bool isRight) {
  if (!isRight) throw std::runtime_error("a wrong result");
}

std::vector<int> numbersBelow(int count) {
  std::vector<int> numbers(static_cast<std::size_t>(count));
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// All of rank 0's are pending before any other rank makes its first.
std::vector<Communicator> postCollectives(Communicator& world, int count) {
  Communicator signals = world.subgroup(numbersBelow(world.size()));
  std::vector<int> values = numbersBelow(count);
  std::vector<Request> requests;
  if (world.rank() != 0) signals.barrier();
  for (int& value : values) requests.push_back(world.allreduceAsync(std::span(&value, 1)));
  if (world.rank() == 0) signals.barrier();
  for (const Request& request : requests) request.wait();
  for (int call = 0; call < count; ++call) require(values[call] == call * world.size());
  return {};
}

// From rank 1 to rank 0, with tags in opposite orders. Those of `first` are all posted first.
std::vector<Communicator> postMessages(int first, Communicator& world, int count) {
  std::vector<int> values = world.rank() == 0 ? std::vector<int>(count) : numbersBelow(count);
  std::vector<Request> requests;
  if (world.rank() != first) world.barrier();
  for (int call = 0; call < count && world.rank() < 2; ++call) {
    const int tag = world.rank() == 0 ? call : count - 1 - call;
    const std::span value(&values[tag], 1);
    requests.push_back(world.rank() == 0 ? world.receiveAsync(value, 1, tag)
                                         : world.sendAsync(value, 0, tag));
  }
  if (world.rank() == first) world.barrier();
  for (const Request& request : requests) request.wait();
  require(values == numbersBelow(count));
  return {};
}

std::vector<Communicator> makeGroups(Communicator& world, int count) {
  std::vector<Communicator> groups;
  while (std::ssize(groups) < count) groups.push_back(world.subgroup(numbersBelow(world.size())));
  std::array one{1};
  groups.back().allreduce(std::span(one));
  require(one[0] == world.size());
  return groups;
}

// `count` messages of 4 KiB from each rank to each other.
std::vector<Communicator> sendBetweenAllPairs(Communicator& world, int count) {
  const std::vector own(1024, world.rank());
  std::vector<int> got(own.size());
  for (int distance = 1; distance < world.size(); ++distance) {
    const int source = (world.rank() + world.size() - distance) % world.size();
    std::vector<Request> sends;
    while (std::ssize(sends) < count)
      sends.push_back(world.sendAsync(std::span(own), (world.rank() + distance) % world.size(), 0));
    for (int message = 0; message < count; ++message) {
      world.receive(std::span(got), source, 0);
      require(got.front() == source && got.back() == source);
    }
    for (const Request& send : sends) send.wait();
  }
  return {};
}

// A page that several processes share counts in equal parts for each.
double mebibytesOf(const std::string& field) {
  std::ifstream lines("/proc/self/smaps_rollup");
  double kibibytes = 0;
  for (std::string word; lines >> word && word != field;) {
  }
  lines >> kibibytes;
  return kibibytes / 1024;
}

double cpuSecondsOf(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

void measure(Communicator& world, const Case& run, int count) {
  std::vector<Communicator> groups;
  world.barrier();
  const double busy = cpuSecondsOf([&] { groups = run(world, count); });
  world.barrier();
  const double idle = cpuSecondsOf([] { std::this_thread::sleep_for(std::chrono::seconds(1)); });
  const auto descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  std::array figures{busy, 100 * idle, mebibytesOf("Pss_Anon:"), mebibytesOf("Pss_Shmem:"),
                     static_cast<double>(descriptors)};
  world.allreduce(std::span(figures));
  for (double& figure : figures) figure /= world.size();
  if (world.rank() != 0) return;
  fmt::print(
      "{:.3f} s of CPU time, then {:.1f}% of a core, {:.1f} MiB private, {:.1f} MiB shared, {:.0f} "
      "descriptors\n",
      figures[0], figures[1], figures[2], figures[3], figures[4]);
}

// Whether all ranks have succeeded.
bool runRanks(const Case& run, int size, int count, const std::string& folder) {
  if (size < 2 || count < 1) throw std::runtime_error("it takes at least 2 ranks and a count of 1");
  for (int rank = 0; rank < size; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw std::runtime_error("cannot fork");
    if (child > 0) continue;
    try {
      Communicator world(std::make_shared<FileStore>(folder), rank, size);
      measure(world, run, count);
    } catch (const std::exception& error) {
      fmt::print(stderr, "{}\n", error.what());
      _exit(1);
    }
    _exit(std::fflush(stdout));
  }
  bool haveSucceeded = true;
  for (int status = 0; wait(&status) > 0;) haveSucceeded = haveSucceeded && status == 0;
  return haveSucceeded;
}

}  // namespace
}  // namespace wigwag::bench

int main(int argc, char** argv) {
  using namespace wigwag::bench;
  const std::map<std::string, Case> cases{{"collectives", postCollectives},
                                          {"receives", std::bind_front(postMessages, 0)},
                                          {"sends", std::bind_front(postMessages, 1)},
                                          {"groups", makeGroups},
                                          {"pairs", sendBetweenAllPairs}};
  std::string folder = std::filesystem::temp_directory_path() / "wigwag-cost-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return 1;
  int status = 1;
  try {
    if (argc != 4 || !cases.contains(argv[1])) throw std::runtime_error("those are its arguments");
    if (runRanks(cases.at(argv[1]), std::stoi(argv[2]), std::stoi(argv[3]), folder)) status = 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "cost_growth collectives|receives|sends|groups|pairs RANKS COUNT: {}\n",
               error.what());
  }
  std::filesystem::remove_all(folder);
  return status;
}
