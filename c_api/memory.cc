#include <wigwag/shared_buffer.h>

#include <map>
#include <utility>

#include "c_api/status.h"
#include "core/os/file_descriptor.h"

namespace c = wigwag::detail::c;
namespace os = wigwag::detail::os;

namespace {

using wigwag::SharedBuffer;
using wigwag::detail::MutexLock;
using Buffers = std::map<const void*, SharedBuffer>;

// Never destroyed, since a program's own exit handlers may free. No buffer is made or destroyed
// under the mutex, which that takes too.
Buffers& allocated() WIGWAG_REQUIRES(os::forkMutex()) {
  static auto* const buffers = new Buffers;
  return *buffers;
}

}  // namespace

WigwagStatus wigwagSharedAlloc(size_t bytes, void** result) {
  return c::guarded([&] {
    c::required(result, "result") = nullptr;
    if (bytes == 0) return;
    SharedBuffer buffer(bytes);
    void* const data = buffer.data();
    const MutexLock lock(os::forkMutex());
    std::swap(allocated()[data], buffer);  // a forked child may have its parent's entry there
    *result = data;
  });
}

WigwagStatus wigwagSharedFree(void* memory) {
  return c::guarded([&] {
    Buffers::node_type freed;
    const MutexLock lock(os::forkMutex());
    freed = allocated().extract(memory);
    if (freed.empty() && memory != nullptr)
      throw wigwag::ArgumentError("the memory is not from wigwagSharedAlloc, or is freed already");
  });
}
