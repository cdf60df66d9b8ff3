# Only the headers of libibverbs are needed here: the library is loaded when RDMA is first wanted.
find_path(WIGWAG_VERBS_INCLUDE_DIR infiniband/verbs.h)
set(recent "")
if(WIGWAG_VERBS_INCLUDE_DIR)
  file(STRINGS ${WIGWAG_VERBS_INCLUDE_DIR}/infiniband/verbs.h recent REGEX "_ibv_query_gid_table")
endif()
if(recent)
  target_sources(wigwag_transport PRIVATE device.cc library.cc queues.cc)
  target_include_directories(wigwag_transport SYSTEM PRIVATE ${WIGWAG_VERBS_INCLUDE_DIR})
  target_link_libraries(wigwag_transport PRIVATE ${CMAKE_DL_LIBS})
  set_property(GLOBAL PROPERTY WIGWAG_HAS_VERBS TRUE)
else()
  target_sources(wigwag_transport PRIVATE device_absent.cc)
endif()
wigwag_report(libibverbs recent "yes" "no (version 32 or later not found), so no RDMA")

target_sources(wigwag_transport PRIVATE
  direct.cc negotiation.cc pins.cc ports.cc rdma.cc ring_pool.cc verbs_link.cc wire.cc)
