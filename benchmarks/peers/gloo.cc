// Gloo's allreduce over TCP, called as PyTorch calls it, as a peer of wigwag-bench. The ranks meet
// in a temporary directory that all must see, and use loopback unless GLOO_SOCKET_IFNAME is set.

#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/config.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "benchmarks/contender.h"

namespace wigwag::bench {
namespace {

// Older versions take the store by reference, newer ones by pointer.
template <class Context, class Store, class Device>
void connectThrough(Context& context, const std::shared_ptr<Store>& store, Device& device) {
  if constexpr (requires { context.connectFullMesh(*store, device); }) {
    context.connectFullMesh(*store, device);
  } else {
    context.connectFullMesh(store, device);
  }
}

class TcpPeer final : public Contender {
 public:
  explicit TcpPeer(const Job& job)
      : context_(std::make_shared<gloo::rendezvous::Context>(job.rank, job.size)) {
    gloo::transport::tcp::attr address("127.0.0.1");
    if (const char* name = std::getenv("GLOO_SOCKET_IFNAME")) address.iface = name;
    auto device = gloo::transport::tcp::CreateDevice(address);

    std::string directory = std::filesystem::temp_directory_path() / "wigwag-bench-XXXXXX";
    if (job.rank == 0 && mkdtemp(directory.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), "cannot create " + directory);
    }
    directory = job.exchange(directory)[0];
    connectThrough(*context_, std::make_shared<gloo::rendezvous::FileStore>(directory), device);
    job.exchange("connected");
    if (job.rank == 0) std::filesystem::remove_all(directory);
  }

  std::string name() const override { return "gloo"; }

  std::string version() const override {
    return "Gloo " + std::to_string(GLOO_VERSION_MAJOR) + "." + std::to_string(GLOO_VERSION_MINOR) +
           ", TCP";
  }

  std::string prepare(const Call& call) override {
    if (call.collective != Collective::kAllreduce || call.type != DataType::kFloat32 ||
        call.op != ReduceOp::kSum) {
      return "its plug-in has only the allreduce that sums float32";
    }
    count_ = call.inputCount;
    return {};
  }

  void run(void* input, void* output) override {
    using Sum = void (*)(void*, const void*, const void*, std::size_t);
    if (count_ == 0) return;  // it refuses an empty buffer
    gloo::AllreduceOptions options(context_);
    if (input != output) options.setInput(static_cast<float*>(input), count_);
    options.setOutput(static_cast<float*>(output), count_);
    options.setReduceFunction(static_cast<Sum>(&gloo::sum<float>));
    gloo::allreduce(options);
  }

  void barrier() override {
    gloo::BarrierOptions options(context_);
    gloo::barrier(options);
  }

 private:
  std::shared_ptr<gloo::rendezvous::Context> context_;
  std::size_t count_ = 0;
};

}  // namespace
}  // namespace wigwag::bench

wigwag::bench::Contender* wigwagBenchPeer(const wigwag::bench::Job& job) {
  return new wigwag::bench::TcpPeer(job);
}
