#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string_view>

#include "transport/verbs/device.h"

namespace wigwag::detail::verbs {

// The functions of libibverbs, which is loaded on first use so that Wigwag runs without it. Those
// that move data are inline in its header, and need no entry.
struct Library {
  decltype(&ibv_get_device_list) getDeviceList;
  decltype(&ibv_free_device_list) freeDeviceList;
  decltype(&ibv_open_device) openDevice;
  decltype(&ibv_close_device) closeDevice;
  decltype(&ibv_query_device) queryDevice;
  decltype(&ibv_query_port) queryPort;
  decltype(&_ibv_query_gid_table) queryGidTable;
  decltype(&ibv_alloc_pd) allocPd;
  decltype(&ibv_dealloc_pd) deallocPd;
  decltype(&ibv_reg_mr) regMr;
  decltype(&ibv_dereg_mr) deregMr;
  decltype(&ibv_create_comp_channel) createCompChannel;
  decltype(&ibv_destroy_comp_channel) destroyCompChannel;
  decltype(&ibv_create_cq) createCq;
  decltype(&ibv_destroy_cq) destroyCq;
  decltype(&ibv_get_cq_event) getCqEvent;
  decltype(&ibv_ack_cq_events) ackCqEvents;
  decltype(&ibv_create_qp) createQp;
  decltype(&ibv_modify_qp) modifyQp;
  decltype(&ibv_destroy_qp) destroyQp;
  decltype(&ibv_wc_status_str) wcStatusStr;
};

// Throws SetupError if it is missing or too old.
const Library& library();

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
std::unique_ptr<CompletionQueue> makeCompletionQueue(std::shared_ptr<ibv_pd> domain,
                                                     std::uint8_t port, std::size_t entries);

}  // namespace wigwag::detail::verbs
