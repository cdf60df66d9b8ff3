#include "test/gloo_cuda/simulated_nccl.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <tuple>
#include <vector>

#include "core/reduce/reducer.h"
#include "core/wait.h"

namespace wigwag::test::simulated_nccl {

using namespace detail::gpu::nccl;
using detail::waitUntil;
using detail::gpu::devices::Stream;
using Bytes = std::vector<std::byte>;

SimulatedNccl& control() { return SimulatedNccl::get(); }

// What the ranks of one communicator share: an endless queue from each to each, for each purpose.
class Network {
 public:
  enum class Lane : std::uint8_t { kConnect, kReady, kData };

  void send(Lane lane, int from, int to, Bytes bytes) {
    const std::lock_guard lock(mutex_);
    queues_[{lane, from, to}].push_back(std::move(bytes));
  }

  bool tryReceive(Lane lane, int from, int to, Bytes& bytes) {
    const std::lock_guard lock(mutex_);
    std::deque<Bytes>& queue = queues_[{lane, from, to}];
    if (queue.empty() || control().dropsAllData || control().isNetworkDown) return false;
    bytes = std::move(queue.front());
    queue.pop_front();
    return true;
  }

  // Of the one split.
  std::shared_ptr<Network> child() {
    const std::lock_guard lock(mutex_);
    return child_ ? child_ : child_ = std::make_shared<Network>();
  }

  std::atomic<int> joined = 0;
  std::atomic<int> ended = 0;

 private:
  std::mutex mutex_;
  std::map<std::tuple<Lane, int, int>, std::deque<Bytes>> queues_;
  std::shared_ptr<Network> child_;
};

// One call. It sends bytes to some ranks, and makes its output of what it gets from others.
struct Transfer {
  struct Part {
    int peer;
    const void* data;
    std::size_t bytes;
  };

  std::string kind;  // NCCL connects once for each
  std::vector<Part> sends{};
  std::vector<int> sources{};
  std::function<void(std::vector<Bytes>&)> finish = [](std::vector<Bytes>&) {};
  std::function<void(Bytes&)> prepare = [](Bytes&) {};
};

struct Member {
  // False if it is aborted first.
  bool receive(Network::Lane lane, int from, Bytes& bytes) const {
    bool hasCome = false;
    waitUntil(
        [&] { return (hasCome = network->tryReceive(lane, from, rank, bytes)) || *isAborted; });
    return hasCome;
  }

  bool meet(Network::Lane lane, const std::vector<Transfer>& transfers) const {
    std::set<int> peers;
    for (const Transfer& transfer : transfers) {
      for (const Transfer::Part& part : transfer.sends) peers.insert(part.peer);
      peers.insert(transfer.sources.begin(), transfer.sources.end());
    }
    for (const int peer : peers) network->send(lane, rank, peer, {});
    Bytes none;
    return std::ranges::all_of(peers, [&](int peer) { return receive(lane, peer, none); });
  }

  void runKernel(const std::vector<Transfer>& transfers) const {
    const std::lock_guard lock(kernelMutex);
    const bool isSound = meet(Network::Lane::kReady, transfers);
    for (const Transfer& transfer : transfers) {
      for (const auto& [peer, data, bytes] : transfer.sends) {
        Bytes copy(bytes, std::byte{0x55});
        if (isSound && bytes > 0) std::memcpy(copy.data(), data, bytes);
        transfer.prepare(copy);
        network->send(Network::Lane::kData, rank, peer, std::move(copy));
      }
    }
    for (const Transfer& transfer : transfers) {
      std::vector<Bytes> parts(transfer.sources.size());
      for (std::size_t i = 0; i < parts.size(); ++i)
        receive(Network::Lane::kData, transfer.sources[i], parts[i]);
      transfer.finish(parts);
    }
  }

  Result join(Network& joined) const {
    ++joined.joined;
    waitUntil([&] { return joined.joined == size || *isAborted; });
    return *isAborted ? Result::kRemoteError : Result::kSuccess;
  }

  // A non-blocking communicator does its work on a thread.
  Result run(std::function<Result()> work) {
    EXPECT_EQ(state.load(), Result::kSuccess) << "the call before is not over";
    if (config.blocking != 0) return work();
    state = Result::kInProgress;
    job = std::jthread([this, work = std::move(work)] { state = work(); });
    return Result::kInProgress;
  }

  std::shared_ptr<Network> network;
  int rank = 0;
  int size = 0;
  std::atomic<Result> state = Result::kSuccess;
  std::shared_ptr<std::atomic<bool>> isAborted = std::make_shared<std::atomic<bool>>();
  std::atomic<bool> isInUse = false;
  std::atomic<int> kernels = 0;  // that are pending, outside graphs
  std::atomic<int> graphs = 0;
  mutable std::mutex kernelMutex;  // NCCL runs one at a time, whatever their streams
  Config config;
  std::set<std::string> connected;
  std::map<Operation, double> factors;
  std::jthread job;
};

struct Registry {
  std::mutex mutex;
  std::map<std::array<char, 128>, std::shared_ptr<Network>> networks;
  std::map<Comm*, std::shared_ptr<Member>> members;
  std::uint64_t ids = 0;
};

Registry& registry() {
  static auto* const instance = new Registry;  // threads may outlive the tests
  return *instance;
}

// One thread's stay inside NCCL.
class Use {
 public:
  explicit Use(Comm* comm) {
    const std::lock_guard lock(registry().mutex);
    member = registry().members.at(comm);
    EXPECT_FALSE(member->isInUse.exchange(true)) << "two threads are inside NCCL";
  }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() { member->isInUse = false; }

  Member* operator->() const { return member.get(); }

  std::shared_ptr<Member> member;
};

struct OpenGroup {
  int depth = 0;
  Comm* comm = nullptr;
  Stream stream = nullptr;
  std::vector<Transfer> transfers;
};
thread_local OpenGroup openGroup;

Result groupStart() {
  ++openGroup.depth;
  return Result::kSuccess;
}

Result groupEnd() {
  if (--openGroup.depth > 0) return Result::kSuccess;
  const OpenGroup group = std::exchange(openGroup, {});
  if (group.transfers.empty()) return Result::kSuccess;
  const Use use(group.comm);
  ++control().groups;
  return use->run([group, weak = std::weak_ptr(use.member), self = use.member.get()] {
    std::vector<Transfer> unconnected;
    for (const Transfer& transfer : group.transfers) {
      if (self->connected.insert(transfer.kind).second) unconnected.push_back(transfer);
    }
    if (!self->meet(Network::Lane::kConnect, unconnected)) return Result::kRemoteError;
    std::atomic<int>& count =
        isSimulatedStreamCaptured(group.stream) ? self->graphs : self->kernels;
    ++count;
    const std::shared_ptr<void> hold(nullptr, [&count, kept = weak.lock()](void*) { --count; });
    launchOnSimulatedStream(
        group.stream, [hold, self, transfers = group.transfers] { self->runKernel(transfers); });
    return Result::kSuccess;
  });
}

Result add(Comm* comm, Stream stream, const std::function<Transfer(Member&)>& describe) {
  groupStart();
  openGroup.transfers.push_back(describe(*Use(comm).member));
  openGroup.comm = comm;
  openGroup.stream = stream;
  ++control().calls;
  return groupEnd();
}

DataType ownTypeOf(Type type) {
  using enum DataType;
  return std::array{kInt8,   kUInt8,   kInt32,   kUInt32,  kInt64,
                    kUInt64, kFloat16, kFloat32, kFloat64, kBFloat16}
      .at(static_cast<int>(type));
}

std::size_t bytesOf(std::size_t count, Type type) { return count * sizeOf(ownTypeOf(type)); }

std::vector<int> allRanks(const Member& member) {
  std::vector<int> ranks;
  for (int rank = 0; rank < member.size; ++rank) ranks.push_back(rank);
  return ranks;
}

// Lays the parts side by side, each cut or padded to `bytes`.
auto concatenateAt(void* output, std::size_t bytes) {
  return [=](std::vector<Bytes>& parts) {
    for (std::byte* to = static_cast<std::byte*>(output); Bytes & part : parts) {
      part.resize(bytes, std::byte{0x55});
      to = std::ranges::copy(part, to).out;
    }
  };
}

// A negative `root` stands for every rank. Rank r gets the input's bytes from r * `stride` on.
Result addReduction(const char* kind, const void* input, void* output, std::size_t count, Type type,
                    Operation op, int root, std::size_t stride, Comm* comm, Stream stream) {
  const DataType own = ownTypeOf(type);
  const std::size_t bytes = bytesOf(count, type);
  EXPECT_EQ((reinterpret_cast<std::uintptr_t>(input) | reinterpret_cast<std::uintptr_t>(output)) %
                sizeOf(own),
            0U)
      << "NCCL's kernels fault on misaligned buffers";
  return add(comm, stream, [&](Member& member) {
    using enum ReduceOp;
    const bool premultiplies = member.factors.contains(op);
    const Reduction reduction =
        premultiplies ? kSum
                      : std::array{kSum, kProduct, kMax, kMin, kAverage}.at(static_cast<int>(op));
    Transfer transfer{kind};
    for (const int peer : allRanks(member)) {
      const bool isTarget = root < 0 || peer == root;
      transfer.sends.push_back(
          {peer, static_cast<const std::byte*>(input) + peer * stride, isTarget ? bytes : 0});
      transfer.sources.push_back(peer);
    }
    if (premultiplies) {
      transfer.prepare = [own, factor = member.factors[op]](Bytes& part) {
        detail::reduce::Reducer(own, sizeOf(own), Reduction::premultipliedSum(factor), 1)
            .prepare(part.data(), part.data(), part.size() / sizeOf(own));
      };
    }
    if (root >= 0 && root != member.rank) return transfer;
    transfer.finish = [=](std::vector<Bytes>& parts) {
      std::vector<const void*> sources;
      for (Bytes& part : parts) {
        part.resize(bytes, std::byte{0x55});
        sources.push_back(part.data());
      }
      detail::reduce::Reducer(own, sizeOf(own), reduction, static_cast<double>(parts.size()))
          .combine(output, sources, count, /*finishes=*/true);
    };
    return transfer;
  });
}

Result end(Comm* comm, bool aborts) {
  const Use use(comm);
  EXPECT_TRUE(aborts || (use->kernels == 0 && use->state == Result::kSuccess))
      << "it is still in use";
  EXPECT_EQ(use->graphs, 0) << "this would wait until the graphs are gone";
  if (aborts) *use->isAborted = true;
  use->job = {};
  ++use->network->ended;
  waitUntil([&] {
    return use->kernels == 0 &&
           (aborts || !control().destroysTogether || use->network->ended == use->size);
  });
  const std::lock_guard lock(registry().mutex);
  registry().members.erase(comm);
  --control().communicators;
  return Result::kSuccess;
}

std::shared_ptr<Member> addMember(std::shared_ptr<Network> network, int rank, int size,
                                  const Config& config) {
  const auto member = std::make_shared<Member>();
  member->network = std::move(network);
  member->rank = rank;
  member->size = size;
  member->config = config;
  const std::lock_guard lock(registry().mutex);
  registry().members[reinterpret_cast<Comm*>(member.get())] = member;
  ++control().communicators;
  return member;
}

const NcclApi kApi{
    .getUniqueId =
        [](UniqueId* id) {
          const std::lock_guard lock(registry().mutex);
          std::memcpy(id->bytes.data(), &++registry().ids, sizeof registry().ids);
          registry().networks[id->bytes] = std::make_shared<Network>();
          return Result::kSuccess;
        },
    .commInitRankConfig =
        [](Comm** comm, int size, UniqueId id, int rank, Config* config) {
          std::unique_lock lock(registry().mutex);
          const std::shared_ptr<Network> network = registry().networks.at(id.bytes);
          lock.unlock();
          Member* const self = addMember(network, rank, size, *config).get();
          *comm = reinterpret_cast<Comm*>(self);
          return self->run([self] {
            return self->rank == control().rankThatCannotSetUp ? Result::kInvalidUsage
                                                               : self->join(*self->network);
          });
        },
    .commGetAsyncError =
        [](Comm* comm, Result* state) {
          *state = Use(comm)->state;
          if (*state == Result::kSuccess && control().isNetworkDown) *state = Result::kRemoteError;
          return Result::kSuccess;
        },
    .commSplit =
        [](Comm* comm, int /*colour*/, int key, Comm** part, Config* config) {
          const Use use(comm);
          const auto child = addMember(use->network->child(), key, use->size, *config);
          if (use->config.splitShare == 1) child->isAborted = use->isAborted;
          return use->run([=, self = use.member.get()] {
            *part = reinterpret_cast<Comm*>(child.get());
            return self->join(*child->network);
          });
        },
    .commAbort = [](Comm* comm) { return end(comm, /*aborts=*/true); },
    .commDestroy = [](Comm* comm) { return end(comm, /*aborts=*/false); },
    .getErrorString =
        [](Result result) {
          return result == Result::kRemoteError ? "remote error" : "invalid usage";
        },
    .getLastError = [](Comm*) { return "simulated"; },
    .groupStart = groupStart,
    .groupEnd = groupEnd,
    .redOpCreatePreMulSum =
        [](Operation* op, void* factor, Type type, ScalarPlace, Comm* comm) {
          const auto read = [&](auto value) {
            std::memcpy(static_cast<void*>(&value), factor, sizeof value);
            return value;
          };
          const Use use(comm);
          *op = static_cast<Operation>(100 + use->factors.size());
          use->factors[*op] = type == Type::kFloat64   ? read(double{})
                              : type == Type::kFloat32 ? read(float{})
                              : type == Type::kFloat16 ? static_cast<float>(read(Float16()))
                                                       : static_cast<float>(read(BFloat16()));
          return Result::kSuccess;
        },
    .redOpDestroy =
        [](Operation op, Comm* comm) {
          EXPECT_EQ(Use(comm)->factors.erase(op), 1U);
          return Result::kSuccess;
        },
    .allReduce =
        [](const void* input, void* output, std::size_t count, Type type, Operation op, Comm* comm,
           Stream stream) {
          return addReduction("allReduce", input, output, count, type, op, -1, 0, comm, stream);
        },
    .reduce =
        [](const void* input, void* output, std::size_t count, Type type, Operation op, int root,
           Comm* comm, Stream stream) {
          return addReduction("reduce", input, output, count, type, op, root, 0, comm, stream);
        },
    .reduceScatter =
        [](const void* input, void* output, std::size_t count, Type type, Operation op, Comm* comm,
           Stream stream) {
          return addReduction("reduceScatter", input, output, count, type, op, -1,
                              bytesOf(count, type), comm, stream);
        },
    .broadcast =
        [](const void* input, void* output, std::size_t count, Type type, int root, Comm* comm,
           Stream stream) {
          return add(comm, stream, [&](Member& member) {
            Transfer transfer{"broadcast", {}, allRanks(member)};
            for (const int peer : allRanks(member))
              transfer.sends.push_back(
                  {peer, input, member.rank == root ? bytesOf(count, type) : 0});
            if (member.rank == root && input == output) return transfer;
            transfer.finish = [=](std::vector<Bytes>& parts) {
              std::vector<Bytes> roots(1, parts[root]);
              concatenateAt(output, bytesOf(count, type))(roots);
            };
            return transfer;
          });
        },
    .allGather =
        [](const void* input, void* output, std::size_t count, Type type, Comm* comm,
           Stream stream) {
          return add(comm, stream, [&](Member& member) {
            Transfer transfer{
                "allGather", {}, allRanks(member), concatenateAt(output, bytesOf(count, type))};
            for (const int peer : allRanks(member))
              transfer.sends.push_back({peer, input, bytesOf(count, type)});
            return transfer;
          });
        },
    .send =
        [](const void* data, std::size_t count, Type type, int peer, Comm* comm, Stream stream) {
          return add(comm, stream, [&](Member&) {
            return Transfer{"send " + std::to_string(peer), {{peer, data, bytesOf(count, type)}}};
          });
        },
    .recv =
        [](void* data, std::size_t count, Type type, int peer, Comm* comm, Stream stream) {
          return add(comm, stream, [&](Member&) {
            return Transfer{"recv " + std::to_string(peer),
                            {},
                            {peer},
                            concatenateAt(data, bytesOf(count, type))};
          });
        },
};

}  // namespace wigwag::test::simulated_nccl

namespace wigwag::test {

const detail::gpu::nccl::NcclApi& SimulatedNccl::api() { return simulated_nccl::kApi; }

SimulatedNccl& SimulatedNccl::get() {
  static SimulatedNccl instance;
  return instance;
}

}  // namespace wigwag::test
