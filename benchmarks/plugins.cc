#include "benchmarks/plugins.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <numeric>
#include <stdexcept>

namespace wigwag::bench {
namespace {

std::string programDirectory() {
  std::array<char, PATH_MAX> path{};
  if (readlink("/proc/self/exe", path.data(), path.size() - 1) < 0) return ".";
  const std::string program = path.data();
  return program.substr(0, program.rfind('/'));
}

// The families of MPI differ in their ABI, so the launcher decides which plug-in fits.
std::vector<std::string> stemsOf(const std::string& peer) {
  if (peer != "mpi") return {peer};
  if (std::getenv("I_MPI_HYDRA_UUID") != nullptr) return {"intelmpi", "mpi"};
  const bool isOpenMpi =
      std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr ||
      (std::getenv("PMIX_RANK") != nullptr && std::getenv("PMI_RANK") == nullptr);
  return {isOpenMpi ? "openmpi" : "mpich", "mpi"};
}

std::string findPlugin(const std::string& peer, const std::string& directory) {
  if (peer.find('/') != std::string::npos) return peer;
  const std::string home = programDirectory();
  std::vector<std::string> directories = {home + "/peers", home + "/" WIGWAG_PEERS_FROM_BIN};
  if (!directory.empty()) directories = {directory};

  std::string tried;
  for (const auto& place : directories) {
    for (const auto& stem : stemsOf(peer)) {
      std::string path = fmt::format("{}/{}.so", place, stem);
      if (access(path.c_str(), F_OK) == 0) return path;
      tried += "\n  " + path;
    }
  }
  throw std::runtime_error(fmt::format(
      "no plug-in for --peer {}. Build benchmarks/peers where that library is installed, and pass "
      "--peer-dir. Looked for:{}",
      peer, tried));
}

std::vector<std::string> allgatherStrings(Communicator& world, const std::string& own) {
  std::vector<std::size_t> lengths(world.size());
  lengths[world.rank()] = own.size();
  world.allgather(std::span(lengths));
  std::string all(std::accumulate(lengths.begin(), lengths.end(), std::size_t{0}), '\0');
  world.allgatherv(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)), lengths);

  std::vector<std::string> strings;
  std::size_t start = 0;
  for (const std::size_t length : lengths) {
    strings.push_back(all.substr(start, length));
    start += length;
  }
  return strings;
}

}  // namespace

std::unique_ptr<Contender> loadPeer(const std::string& peer, const std::string& directory,
                                    Communicator& world, void* stream) {
  // Global, because Open MPI's own plug-ins look for its symbols there. Never closed, because an
  // MPI leaves threads and exit handlers behind.
  void* plugin = dlopen(findPlugin(peer, directory).c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = plugin != nullptr ? dlsym(plugin, "wigwagBenchPeer") : nullptr;
  if (entry == nullptr) throw std::runtime_error(fmt::format("--peer {}: {}", peer, dlerror()));

  const Job job = {world.rank(), world.size(),
                   [&world](const std::string& own) { return allgatherStrings(world, own); },
                   stream};
  return std::unique_ptr<Contender>(reinterpret_cast<decltype(&wigwagBenchPeer)>(entry)(job));
}

}  // namespace wigwag::bench
