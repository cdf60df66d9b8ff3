set(kernels reduce/kernels/portable.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernels reduce/kernels/avx2.cc reduce/kernels/avx512.cc)
  set_source_files_properties(reduce/kernels/avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(reduce/kernels/avx512.cc PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mf16c")
endif()
# A fused multiply-add rounds differently, and only some instruction sets have one.
set_property(SOURCE ${kernels} reduce/narrow_float.cc APPEND PROPERTY
  COMPILE_OPTIONS -fno-fast-math -ffp-contract=off)
if(NOT WIGWAG_SANITIZE)
  # Unoptimised, the vector code is too slow even for tests.
  set_property(SOURCE ${kernels} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Debug>:-O2>)
endif()

wigwag_add_part(core SOURCES
  ${kernels}
  crypto/checksum.cc
  crypto/cipher.cc
  crypto/hmac.cc
  escape.cc
  interface_defaults.cc
  log.cc
  names.cc
  options.cc
  os/caches.cc
  os/cpu_quota.cc
  os/dynamic_library.cc
  os/file_descriptor.cc
  os/peer_process.cc
  os/shared_memory.cc
  os/socket.cc
  os/socket_address.cc
  os/system.cc
  reduce/narrow_float.cc
  reduce/reducer.cc
  shared_buffers.cc
  strided_array.cc)
target_link_libraries(wigwag_core PRIVATE ISAL::isal OpenSSL::Crypto ${CMAKE_DL_LIBS})

# Only the headers of hwloc are needed here: the library is loaded when it is first wanted.
wigwag_find_header(WIGWAG_HWLOC_INCLUDE_DIR hwloc.h)
set(hwloc_works FALSE)
if(WIGWAG_HWLOC_INCLUDE_DIR)
  wigwag_try_link(hwloc_works [[
    #include <hwloc.h>
    static_assert(HWLOC_API_VERSION >= 0x20100 && HWLOC_API_VERSION < 0x30000);
    int main() {}]]
    INCLUDES ${WIGWAG_HWLOC_INCLUDE_DIR})
endif()
if(hwloc_works)
  target_sources(wigwag_core PRIVATE os/machine.cc)
  target_include_directories(wigwag_core SYSTEM PRIVATE ${WIGWAG_HWLOC_INCLUDE_DIR})
  set_property(GLOBAL PROPERTY WIGWAG_HAS_HWLOC TRUE)
else()
  target_sources(wigwag_core PRIVATE os/machine_absent.cc)
endif()
wigwag_report(hwloc hwloc_works "yes"
  "no (version 2.1 or a later 2.x not found), so all ranks count as sharing a cache, and all RDMA devices as near")
