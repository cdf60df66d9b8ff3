// The collectives and messages of `wigwag.Communicator`. Each is written once, as a function from
// its Python arguments to a description of the call, and gets a blocking and an `_async` method.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <wigwag/error.h>

#include <array>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "python/binding/bindings.h"

namespace wigwag::binding {
namespace {

using nb::arg;
using enum Collective;
using python::GpuGroup;
using python::Message;

using Object = nb::handle;
using Objects = const std::vector<nb::object>&;
using Op = const std::variant<ReduceOp, Reduction>&;
using MessageList = const std::vector<std::pair<nb::object, int>>&;
using CountList = const std::vector<std::int64_t>&;

Reduction reductionOf(Op op) {
  return std::visit([](const auto& given) { return Reduction(given); }, op);
}

// The descriptions of calls: `CollectiveOp`, and these four.

struct ReplicasOp {
  std::span<const Buffer> replicas;
  Reduction reduction;
};

struct SendOp {
  const Array& data;
  int destination;
  std::int64_t tag;
};

struct ReceiveOp {
  const Array& data;
  std::vector<int> sources;  // one, unless `data` is contiguous
  std::int64_t tag;
};

struct SendReceiveOp {
  std::vector<Message> sends;
  std::vector<Message> receives;
};

void run(Communicator& c, const CollectiveOp& op) { c.run(op); }
Request start(Communicator& c, const CollectiveOp& op) { return c.runAsync(op); }

void run(Communicator& c, const ReplicasOp& op) { c.allreduceReplicas(op.replicas, op.reduction); }
Request start(Communicator& c, const ReplicasOp& op) {
  return c.allreduceReplicasAsync(op.replicas, op.reduction);
}

void run(Communicator& c, const SendOp& op) {
  op.data.isContiguous() ? c.send(op.data.buffer(), op.destination, op.tag)
                         : c.sendArray(op.data.descriptor(), op.destination, op.tag);
}
Request start(Communicator& c, const SendOp& op) {
  return op.data.isContiguous() ? c.sendAsync(op.data.buffer(), op.destination, op.tag)
                                : c.sendArrayAsync(op.data.descriptor(), op.destination, op.tag);
}

Received run(Communicator& c, const ReceiveOp& op) {
  return op.data.isContiguous() || op.sources.size() != 1
             ? c.receive(op.data.buffer(), op.sources, op.tag)
             : c.receiveArray(op.data.descriptor(), op.sources[0], op.tag);
}
Request start(Communicator& c, const ReceiveOp& op) {
  return op.data.isContiguous() || op.sources.size() != 1
             ? c.receiveAsync(op.data.buffer(), op.sources, op.tag)
             : c.receiveArrayAsync(op.data.descriptor(), op.sources[0], op.tag);
}

// Refuses what the library would, which must not happen once another message has started.
void checkMessages(const Communicator& c, const std::vector<Message>& messages, bool areSends) {
  for (std::size_t i = 0; i < messages.size(); ++i) {
    const auto refuse = [&](const std::string& problem) {
      throw ArgumentError("send_receive on rank " + std::to_string(c.globalRank()) + ": " +
                          (areSends ? "sends[" : "receives[") + std::to_string(i) + "] " + problem);
    };
    const Message& one = messages[i];
    if ((one.peer < 0 || one.peer >= c.size()) && (areSends || one.peer != kAnySource)) {
      refuse("has the peer " + std::to_string(one.peer) + ", but it must be from 0 to " +
             std::to_string(c.size() - 1));
    }
    if (one.data.data() == nullptr && one.data.count() > 0) refuse("has no memory");
  }
}

// The caller gets no `Received`, and so could not tell that a message was short.
void run(Communicator& c, const SendReceiveOp& op) {
  checkMessages(c, op.sends, /*areSends=*/true);
  checkMessages(c, op.receives, /*areSends=*/false);
  std::vector<Request> requests;
  requests.reserve(op.receives.size() + op.sends.size());
  for (const Message& one : op.receives) requests.push_back(c.receiveAsync(one.data, one.peer));
  for (const Message& one : op.sends) requests.push_back(c.sendAsync(one.data, one.peer));
  for (const Request& request : requests) request.wait();
  for (std::size_t i = 0; i < op.receives.size(); ++i) {
    const Received got = requests[i].received();
    if (got.count == op.receives[i].data.count()) continue;
    throw MismatchError("send_receive on rank " + std::to_string(c.globalRank()) + ": receives[" +
                            std::to_string(i) + "] expects " +
                            std::to_string(op.receives[i].data.count()) +
                            " elements, but its peer sent " + std::to_string(got.count),
                        {got.source});
  }
}

// The same calls on the GPU.

Message messageOf(const Array& data, int peer) {
  if (data.isContiguous()) return {data.buffer(), peer};
  const ArrayDescriptor& array = data.descriptor();
  return {{array.base, data.count(), array.type, array.elementSize}, peer, &array};
}

GpuGroup::Started start(GpuGroup& gpu, const CollectiveOp& op) { return gpu.run(op); }
GpuGroup::Started start(GpuGroup& gpu, const ReplicasOp& op) {
  return gpu.allreduceReplicas(op.replicas, op.reduction);
}
GpuGroup::Started start(GpuGroup& gpu, const SendOp& op) {
  return gpu.sendReceive(std::array{messageOf(op.data, op.destination)}, {});
}
GpuGroup::Started start(GpuGroup& gpu, const ReceiveOp& op) {
  return gpu.sendReceive({}, std::array{messageOf(op.data, op.sources.front())});
}
GpuGroup::Started start(GpuGroup& gpu, const SendReceiveOp& op) {
  return gpu.sendReceive(op.sends, op.receives);
}

// Defines the method `name`, which takes the `Args` of `describe`.
template <class Description, class... Args, class... Names>
void defineBlocking(nb::class_<CommunicatorHandle>& type, const char* name, const char* doc,
                    Description (*describe)(Operands&, Args...), const Names&... names) {
  type.def(
      name,
      [name, describe](const CommunicatorHandle& self, Args... args) {
        const std::shared_ptr<OpenCommunicator> open = self.share(name);
        Operands operands(name, self.place(), *open);
        const Description description = describe(operands, args...);
        if (!operands.areOnGpu())
          return open->useIfHealthy([&](Communicator& c) { return run(c, description); });
        return open->use([&, gpu = open->gpu()](Communicator& /*host*/) {
          if constexpr (std::is_same_v<Description, ReceiveOp>) {
            return start(*gpu, description)->received();
          } else {
            start(*gpu, description)->wait();
          }
        });
      },
      names..., doc);
}

// Defines that method, and `name`_async.
template <class Description, class... Args, class... Names>
void define(nb::class_<CommunicatorHandle>& type, const char* name, const char* doc,
            Description (*describe)(Operands&, Args...), const Names&... names) {
  defineBlocking(type, name, doc, describe, names...);
  type.def((std::string(name) + "_async").c_str(),
           [name, describe](const CommunicatorHandle& self, Args... args) {
             const std::shared_ptr<OpenCommunicator> open = self.share(name);
             auto call = std::make_shared<PendingCall>(name, self.place(), *open);
             const Description description = describe(*call->operands, args...);
             if (call->operands->areOnGpu()) {
               call->onGpu = open->use([&, gpu = open->gpu()](Communicator& /*host*/) {
                 return start(*gpu, description);
               });
             } else {
               call->request =
                   open->useIfHealthy([&](Communicator& c) { return start(c, description); });
             }
             if (call->onGpu || !std::is_same_v<Description, ReceiveOp>) open->keep(call);
             return RequestHandle(std::move(call));
           },
           names..., doc);
}

// For the collectives that take a strided array.
CollectiveOp inPlace(Operands& in, Object data, CollectiveOp op) {
  const Array& array = in.borrow(data, Access::kWrite, "data");
  if (array.isContiguous()) {
    op.input = op.output = array.buffer();
  } else {
    op.array = &array.descriptor();
  }
  return op;
}

CollectiveOp between(Operands& in, Object input, Object output, CollectiveOp op) {
  op.input = in.input(input);
  op.output = in.output(output);
  return op;
}

void bindReducingCalls(nb::class_<CommunicatorHandle>& type) {
  const auto opArg = arg("op").noconvert() = ReduceOp::kSum;  // or any int would pass for one
  define(
      type, "allreduce", "Every rank gets the reduction of all ranks' elements, in place.",
      +[](Operands& in, Object data, Op op) {
        return inPlace(in, data, {.collective = kAllreduce, .reduction = reductionOf(op)});
      },
      arg("data"), opArg);
  define(
      type, "allreduce", "The same, from `input` to `output`.",
      +[](Operands& in, Object input, Object output, Op op) {
        return between(in, input, output, {.collective = kAllreduce, .reduction = reductionOf(op)});
      },
      arg("input"), arg("output"), opArg);
  define(
      type, "allreduce_batch", "One allreduce for each array, with the small ones fused.",
      +[](Operands& in, Objects batch, Op op) {
        return CollectiveOp{.collective = kAllreduce,
                            .reduction = reductionOf(op),
                            .batch = in.writableList(batch, "batch")};
      },
      arg("batch"), opArg);
  define(
      type, "allreduce_replicas", "Reduces over these arrays and the ranks. All get the result.",
      +[](Operands& in, Objects replicas, Op op) {
        return ReplicasOp{in.writableList(replicas, "replicas"), reductionOf(op)};
      },
      arg("replicas"), opArg);
  define(
      type, "reduce", "Only `root` gets the reduction, in place.",
      +[](Operands& in, Object data, int root, Op op) {
        const Buffer buffer = in.borrow(data, Access::kWrite, "data").buffer();
        return CollectiveOp{.collective = kReduce,
                            .input = buffer,
                            .output = buffer,
                            .root = root,
                            .reduction = reductionOf(op)};
      },
      arg("data"), arg("root"), opArg);
  define(
      type, "reduce", "The same, from `input` to the root's `output`.",
      +[](Operands& in, Object input, Object output, int root, Op op) {
        return between(in, input, output,
                       {.collective = kReduce, .root = root, .reduction = reductionOf(op)});
      },
      arg("input"), arg("output").none(), arg("root"), opArg);
  define(
      type, "reduce_scatter", "Rank r gets part r of the reduction.",
      +[](Operands& in, Object input, Object output, Op op) {
        return between(in, input, output,
                       {.collective = kReduceScatter, .reduction = reductionOf(op)});
      },
      arg("input"), arg("output"), opArg);
  define(
      type, "reduce_scatterv", "Rank r gets part r of the reduction, of counts[r] elements.",
      +[](Operands& in, Object input, CountList counts, Object output, Op op) {
        return between(in, input, output,
                       {.collective = kReduceScatter,
                        .counts = in.counts(counts, "counts"),
                        .reduction = reductionOf(op)});
      },
      arg("input"), arg("counts"), arg("output"), opArg);
}

void bindMovingCalls(nb::class_<CommunicatorHandle>& type) {
  define(
      type, "broadcast", "Every rank gets the root's elements, in place.",
      +[](Operands& in, Object data, int root) {
        return inPlace(in, data, {.collective = kBroadcast, .root = root});
      },
      arg("data"), arg("root"));
  define(
      type, "broadcast", "The same, from the root's `input` to `output`.",
      +[](Operands& in, Object input, Object output, int root) {
        return between(in, input, output, {.collective = kBroadcast, .root = root});
      },
      arg("input").none(), arg("output"), arg("root"));
  define(
      type, "allgather", "Part r of every rank's `data` becomes that of rank r.",
      +[](Operands& in, Object data) {
        const Buffer whole = in.borrow(data, Access::kWrite, "data").buffer();
        return CollectiveOp{
            .collective = kAllgather, .input = in.ownPartOf(whole, "data"), .output = whole};
      },
      arg("data"));
  define(
      type, "allgather", "Part r of every `output` becomes rank r's `input`.",
      +[](Operands& in, Object input, Object output) {
        return between(in, input, output, {.collective = kAllgather});
      },
      arg("input"), arg("output"));
  define(
      type, "allgatherv", "Part r of every `output` becomes rank r's counts[r] elements.",
      +[](Operands& in, Object input, Object output, CountList counts) {
        return between(in, input, output,
                       {.collective = kAllgather, .counts = in.counts(counts, "counts")});
      },
      arg("input"), arg("output"), arg("counts"));
  define(
      type, "gather", "Part r of the root's `output` becomes rank r's `input`.",
      +[](Operands& in, Object input, Object output, int root) {
        return between(in, input, output, {.collective = kGather, .root = root});
      },
      arg("input"), arg("output").none(), arg("root"));
  define(
      type, "gatherv", "Part r of the root's `output` becomes rank r's counts[r] elements.",
      +[](Operands& in, Object input, Object output, CountList counts, int root) {
        return between(
            in, input, output,
            {.collective = kGather, .counts = in.counts(counts, "counts"), .root = root});
      },
      arg("input"), arg("output").none(), arg("counts"), arg("root"));
  define(
      type, "scatter", "Rank r gets part r of the root's `input`.",
      +[](Operands& in, Object input, Object output, int root) {
        return between(in, input, output, {.collective = kScatter, .root = root});
      },
      arg("input").none(), arg("output"), arg("root"));
  define(
      type, "scatterv", "Rank r gets part r of the root's `input`, of counts[r] elements.",
      +[](Operands& in, Object input, CountList counts, Object output, int root) {
        return between(
            in, input, output,
            {.collective = kScatter, .counts = in.counts(counts, "counts"), .root = root});
      },
      arg("input").none(), arg("counts"), arg("output"), arg("root"));
  define(
      type, "alltoall", "Part r of `input` goes to rank r, and part r of `output` comes from it.",
      +[](Operands& in, Object input, Object output) {
        return between(in, input, output, {.collective = kAlltoall});
      },
      arg("input"), arg("output"));
  define(
      type, "alltoallv", "An alltoall in which each rank passes counts of its own.",
      +[](Operands& in, Object input, CountList inputCounts, Object output,
          CountList outputCounts) {
        return between(in, input, output,
                       {.collective = kAlltoallv,
                        .counts = in.counts(inputCounts, "input_counts"),
                        .outputCounts = in.counts(outputCounts, "output_counts")});
      },
      arg("input"), arg("input_counts"), arg("output"), arg("output_counts"));
  define(
      type, "barrier", "Ends once every rank has called it.",
      +[](Operands& /*in*/) { return CollectiveOp{.collective = kBarrier}; });
}

const Array& borrowMessage(Operands& in, Object data, Access access, std::int64_t tag) {
  const Array& array = in.borrow(data, access, "data");
  if (array.isOnGpu() && tag != 0) in.argument("tag").refuse("must be 0 for an array on a GPU");
  return array;
}

void bindMessages(nb::class_<CommunicatorHandle>& type) {
  define(
      type, "send", "Sends `data` to one rank. A large message waits for its receiver.",
      +[](Operands& in, Object data, int destination, std::int64_t tag) {
        return SendOp{borrowMessage(in, data, Access::kRead, tag), destination, tag};
      },
      arg("data"), arg("destination"), arg("tag") = 0);
  define(
      type, "receive", "Takes the first message with `tag` from a rank, a list or ANY_SOURCE.",
      +[](Operands& in, Object data, const std::variant<int, std::vector<int>>& source,
          std::int64_t tag) {
        const int* const only = std::get_if<int>(&source);
        ReceiveOp op{borrowMessage(in, data, Access::kWrite, tag),
                     only != nullptr ? std::vector{*only} : std::get<1>(source), tag};
        if (in.areOnGpu() && (op.sources.size() != 1 || op.sources[0] == kAnySource))
          in.argument("source").refuse("must be one rank for an array on a GPU");
        return op;
      },
      arg("data"), arg("source"), arg("tag") = 0);
  defineBlocking(
      type, "send_receive", "Messages with tag 0 that move on together, as (array, rank) pairs.",
      +[](Operands& in, MessageList sends, MessageList receives) {
        SendReceiveOp op;
        for (const auto& [data, peer] : sends)
          op.sends.push_back({in.borrow(data, Access::kRead, "sends").buffer(), peer});
        for (const auto& [data, peer] : receives)
          op.receives.push_back({in.borrow(data, Access::kWrite, "receives").buffer(), peer});
        return op;
      },
      arg("sends"), arg("receives"));
}

}  // namespace

void bindReductions(nb::module_& module) {
  nb::enum_<ReduceOp>(module, "ReduceOp", "How the ranks' elements are combined.")
      .value("SUM", ReduceOp::kSum)
      .value("AVERAGE", ReduceOp::kAverage)
      .value("PRODUCT", ReduceOp::kProduct)
      .value("MIN", ReduceOp::kMin)
      .value("MAX", ReduceOp::kMax)
      .value("BIT_AND", ReduceOp::kBitAnd)
      .value("BIT_OR", ReduceOp::kBitOr)
      .value("BIT_XOR", ReduceOp::kBitXor);
  nb::class_<Reduction>(module, "Reduction", "A reduction that has a parameter.")
      .def_static("premultiplied_sum", &Reduction::premultipliedSum, arg("factor"),
                  "Each rank multiplies its elements by its own `factor` before the sum.");
}

void bindCalls(nb::class_<CommunicatorHandle>& type) {
  bindReducingCalls(type);
  bindMovingCalls(type);
  bindMessages(type);
}

}  // namespace wigwag::binding
