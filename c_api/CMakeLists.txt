wigwag_add_part(c_api USES communicator SOURCES arrays.cc collectives.cc communicators.cc memory.cc status.cc)

if(TARGET wigwag_gpu)
  target_link_libraries(wigwag_c_api PUBLIC wigwag_gpu)
endif()
target_compile_definitions(wigwag_c_api PRIVATE WIGWAG_HAS_CUDA=$<TARGET_EXISTS:wigwag_gpu>)
