#include <wigwag/store.h>

#include <chrono>
#include <memory>

#include "c_api/handle.h"

namespace c = wigwag::detail::c;

namespace {

// `make` returns the communicator for host buffers, or nothing if there is to be none.
template <class Make>
WigwagStatus makeHostHandle(WigwagComm** result, Make make) {
  return c::guarded([&] {
    c::required(result, "result") = nullptr;
    auto handle = std::make_unique<WigwagComm>();
    handle->host = make();
    if (handle->host) *result = handle.release();
  });
}

wigwag::Communicator& hostOf(WigwagComm* comm) {
  std::optional<wigwag::Communicator>& host = c::required(comm, "communicator").host;
  if (!host) throw wigwag::ArgumentError("this call takes a communicator for host buffers");
  return *host;
}

std::shared_ptr<wigwag::Store> storeIn(const char* directory) {
  c::required(directory, "directory");
  return std::make_shared<wigwag::FileStore>(directory);
}

}  // namespace

WigwagStatus wigwagCommFromEnvironment(WigwagComm** result) {
  return makeHostHandle(result, [] { return wigwag::Communicator::fromEnvironment(); });
}

WigwagStatus wigwagCommFromDirectory(const char* directory, int rank, int size,
                                     WigwagComm** result) {
  return makeHostHandle(result,
                        [&] { return wigwag::Communicator(storeIn(directory), rank, size); });
}

WigwagStatus wigwagCommOnDevice(WigwagComm* world, WigwagStream stream, WigwagComm** result) {
  return c::guarded([&] {
    c::required(result, "result") = nullptr;
    auto handle = std::make_unique<WigwagComm>();
    handle->stream = stream;
    [[maybe_unused]] wigwag::Communicator& host = hostOf(world);
#if WIGWAG_HAS_CUDA
    handle->gpu.emplace(host);
    *result = handle.release();
#else
    throw c::NoCudaError();
#endif
  });
}

WigwagStatus wigwagCommSplit(WigwagComm* comm, int colour, int key, WigwagComm** result) {
  return makeHostHandle(result, [&] { return hostOf(comm).split(colour, key); });
}

WigwagStatus wigwagCommShrink(WigwagComm* comm, WigwagComm** result) {
  return makeHostHandle(result, [&] { return hostOf(comm).shrink(); });
}

WigwagStatus wigwagCommGrow(WigwagComm* comm, const char* directory, int count,
                            WigwagComm** result) {
  return makeHostHandle(result, [&] { return hostOf(comm).grow(storeIn(directory), count); });
}

WigwagStatus wigwagCommJoin(const char* directory, WigwagComm** result) {
  return makeHostHandle(result, [&] { return wigwag::Communicator::join(storeIn(directory)); });
}

WigwagStatus wigwagCommFinishedCalls(WigwagComm* comm, uint64_t* calls) {
  return c::guarded([&] { c::required(calls, "result") = hostOf(comm).finishedCalls(); });
}

WigwagStatus wigwagCommFinishedBeforeShrink(WigwagComm* comm, uint64_t* calls) {
  return c::guarded([&] { c::required(calls, "result") = hostOf(comm).finishedBeforeShrink(); });
}

void wigwagCommDestroy(WigwagComm* comm) {
  c::guarded([&] { delete comm; });
}

WigwagStatus wigwagCommRank(const WigwagComm* comm, int* rank) {
  return c::withCommunicator(
      comm, [&](auto& group, auto...) { c::required(rank, "result") = group.rank(); });
}

WigwagStatus wigwagCommSize(const WigwagComm* comm, int* size) {
  return c::withCommunicator(
      comm, [&](auto& group, auto...) { c::required(size, "result") = group.size(); });
}

WigwagStatus wigwagCommSetTimeout(WigwagComm* comm, int64_t milliseconds) {
  return c::withCommunicator(comm, [&](auto& group, auto...) {
    group.setTimeout(std::chrono::milliseconds(milliseconds));
  });
}

WigwagStatus wigwagCommAbort(WigwagComm* comm, const char* reason) {
  return c::withCommunicator(comm, [&](auto& group, auto...) {
    group.abort(reason != nullptr ? reason : "no reason was given");
  });
}

WigwagStatus wigwagCommSetStream(WigwagComm* comm, WigwagStream stream) {
  return c::guarded([&] {
    if (c::required(comm, "communicator").host) {
      throw wigwag::ArgumentError("a communicator for host buffers has no stream");
    }
    comm->stream = stream;
  });
}

WigwagStatus wigwagCommCheck(const WigwagComm* comm) {
  return c::withCommunicator(comm, [](auto& group, auto...) { group.check(); });
}
