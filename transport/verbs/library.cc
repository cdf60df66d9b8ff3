#include "transport/verbs/library.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <cerrno>

#include "core/file_descriptor.h"

namespace wigwag::detail::verbs {
namespace {

// Never unloaded: its providers stay in use until the process ends.
Library load() {
  void* handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw SetupError(fmt::format("cannot load libibverbs: {}", dlerror()));
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function != nullptr) return;
    throw SetupError(fmt::format("libibverbs lacks {}; it must be version 32 or later", name));
  };
  Library loaded{};
  find(loaded.getDeviceList, "ibv_get_device_list");
  find(loaded.freeDeviceList, "ibv_free_device_list");
  find(loaded.openDevice, "ibv_open_device");
  find(loaded.closeDevice, "ibv_close_device");
  find(loaded.queryDevice, "ibv_query_device");
  find(loaded.queryPort, "ibv_query_port");
  find(loaded.queryGidTable, "_ibv_query_gid_table");
  find(loaded.allocPd, "ibv_alloc_pd");
  find(loaded.deallocPd, "ibv_dealloc_pd");
  find(loaded.regMr, "ibv_reg_mr");
  find(loaded.deregMr, "ibv_dereg_mr");
  find(loaded.createCompChannel, "ibv_create_comp_channel");
  find(loaded.destroyCompChannel, "ibv_destroy_comp_channel");
  find(loaded.createCq, "ibv_create_cq");
  find(loaded.destroyCq, "ibv_destroy_cq");
  find(loaded.getCqEvent, "ibv_get_cq_event");
  find(loaded.ackCqEvents, "ibv_ack_cq_events");
  find(loaded.createQp, "ibv_create_qp");
  find(loaded.modifyQp, "ibv_modify_qp");
  find(loaded.destroyQp, "ibv_destroy_qp");
  find(loaded.wcStatusStr, "ibv_wc_status_str");

  // On older kernels a fork would leave the device with the child's copy of a pinned page, unless
  // the library hides such pages from the child.
  constexpr int kForkUnneeded = 2;  // IBV_FORK_UNNEEDED, which older headers lack
  const auto forkStatus = reinterpret_cast<int (*)()>(dlsym(handle, "ibv_is_fork_initialized"));
  if (forkStatus == nullptr || forkStatus() != kForkUnneeded) {
    decltype(&ibv_fork_init) forkInit = nullptr;
    find(forkInit, "ibv_fork_init");
    forkInit();
  }
  return loaded;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

void throwVerbsError(std::string_view what) {
  if (errno != ENOMEM) throwSystemError(what);
  throw ResourceError(
      fmt::format("{}: out of memory. The limit on locked memory is the usual cause; raise it with "
                  "ulimit -l.",
                  what));
}

}  // namespace wigwag::detail::verbs
