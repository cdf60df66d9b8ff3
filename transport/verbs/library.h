#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "core/os/dynamic_library.h"
#include "transport/verbs/device.h"

namespace wigwag::detail::verbs {

// The functions of libibverbs, which is loaded on first use so that Wigwag runs without it. Those
// that move data are inline in its header, and need no entry.
struct Library {
  os::DynamicLibrary file{{"libibverbs.so.1"}};
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_get_device_list);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_free_device_list);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_open_device);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_close_device);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_query_device);
  WIGWAG_DYNAMIC_FUNCTION(file, _ibv_query_gid_table);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_get_async_event);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_ack_async_event);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_event_type_str);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_alloc_pd);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_dealloc_pd);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_reg_mr_iova2);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_dereg_mr);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_create_comp_channel);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_destroy_comp_channel);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_create_cq);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_destroy_cq);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_get_cq_event);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_ack_cq_events);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_create_qp);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_modify_qp);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_destroy_qp);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_wc_status_str);
  WIGWAG_DYNAMIC_FUNCTION(file, ibv_fork_init);
};

// Throws SetupError if it is missing or too old.
const Library& library();

// What keeps a fork from leaving a device with the child's copy of a pinned page.
enum class ForkProtection : std::uint8_t {
  kByKernel,     // it copies pinned pages for the child, since Linux 5.12
  kHiddenPages,  // libibverbs leaves every page with a pinned byte out of the child
  kNone,         // something had pinned memory before libibverbs was asked for that
};

ForkProtection forkProtection();

template <class T>
using Handle = std::unique_ptr<T, int (*)(T*)>;

// Throws errno as the reason why `what` failed.
[[noreturn]] void throwVerbsError(std::string_view what);

template <class T>
Handle<T> own(T* made, int (*destroy)(T*), std::string_view what) {
  if (made == nullptr) throwVerbsError(what);
  return {made, destroy};
}

// `domain` keeps its device open.
std::shared_ptr<CompletionQueue> makeCompletionQueue(std::shared_ptr<ibv_pd> domain,
                                                     std::uint8_t port, QueueSettings settings,
                                                     std::size_t entries);

// Passes an event that is fatal to a queue pair or a completion queue on to CompletionQueue::fault.
// The event must not have been acknowledged, since that is what keeps its queue alive.
void noteQueueEvent(const ibv_async_event& event) noexcept;

}  // namespace wigwag::detail::verbs
