foreach(name cost_growth fault_times)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE wigwag::wigwag fmt::fmt)
endforeach()

# Both are header-only, so a bare copy under CMAKE_PREFIX_PATH or CMAKE_INCLUDE_PATH will do.
wigwag_find_header(CLI11_INCLUDE_DIR CLI/CLI.hpp)
wigwag_find_header(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp)
if(NOT CLI11_INCLUDE_DIR OR NOT NLOHMANN_JSON_INCLUDE_DIR)
  message(WARNING "wigwag-bench is left out: it needs CLI11 and nlohmann-json "
    "(on Debian and Ubuntu, libcli11-dev and nlohmann-json3-dev)")
  return()
endif()

set(WIGWAG_PEERS_DIR ${CMAKE_INSTALL_LIBDIR}/wigwag/peers)

# Everything but main(), so that tests can reach it.
add_library(wigwag_bench STATIC
  command_line.cc host_device.cc launch.cc pattern.cc plugins.cc report.cc report_json.cc trial.cc
  workload.cc)
target_include_directories(wigwag_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(wigwag_bench SYSTEM PUBLIC
  ${CLI11_INCLUDE_DIR} ${NLOHMANN_JSON_INCLUDE_DIR})
target_compile_definitions(wigwag_bench PRIVATE WIGWAG_PEERS_FROM_BIN="${bin_to_lib}/wigwag/peers")
target_link_libraries(wigwag_bench PUBLIC wigwag::wigwag fmt::fmt ${CMAKE_DL_LIBS})
# These two are slow to optimise, and nothing in them is timed.
set_source_files_properties(command_line.cc report_json.cc PROPERTIES COMPILE_OPTIONS -O0)

if(TARGET wigwag::cuda)
  target_sources(wigwag_bench PRIVATE cuda_device.cc)
  target_compile_definitions(wigwag_bench PUBLIC WIGWAG_BENCH_CUDA)
  target_link_libraries(wigwag_bench PRIVATE wigwag::cuda)
endif()

add_executable(wigwag-bench main.cc)
target_link_libraries(wigwag-bench PRIVATE wigwag_bench)
install(TARGETS wigwag-bench)

add_subdirectory(peers)
