# Only the headers of libibverbs are needed here: the library is loaded when RDMA is first wanted.
wigwag_find_header(WIGWAG_VERBS_INCLUDE_DIR infiniband/verbs.h)
set(recent "")
if(WIGWAG_VERBS_INCLUDE_DIR)
  file(STRINGS ${WIGWAG_VERBS_INCLUDE_DIR}/infiniband/verbs.h recent REGEX "_ibv_query_gid_table")
endif()
if(recent)
  target_sources(wigwag_transport PRIVATE device.cc library.cc queues.cc)
  target_include_directories(wigwag_transport SYSTEM PRIVATE ${WIGWAG_VERBS_INCLUDE_DIR})
  set_property(GLOBAL PROPERTY WIGWAG_HAS_VERBS TRUE)
else()
  target_sources(wigwag_transport PRIVATE device_absent.cc)
endif()
wigwag_report(libibverbs recent "yes" "no (version 32 or later not found), so no RDMA")

target_sources(wigwag_transport PRIVATE
  connect_threads.cc direct.cc locality.cc memory_registry.cc ports.cc rdma_ring.cc ring_pool.cc
  verbs_connector.cc verbs_link.cc verbs_provider.cc)
