wigwag_add_test(algorithms USES analysis SHARDS 2 SOURCES
  cost_test.cc
  geometry_test.cc
  schedules_test.cc
  verifier_test.cc)

wigwag_find_header(CLI11_INCLUDE_DIR CLI/CLI.hpp)
if(WIGWAG_TOOLS AND CLI11_INCLUDE_DIR AND NOT WIGWAG_SANITIZE)
  add_executable(wigwag-simulate simulate.cc)
  target_include_directories(wigwag-simulate SYSTEM PRIVATE ${CLI11_INCLUDE_DIR})
  target_compile_options(wigwag-simulate PRIVATE -O0)
  target_link_libraries(wigwag-simulate PRIVATE wigwag_analysis)
  add_test(NAME simulate COMMAND wigwag-simulate allreduce --hosts 4 --per-host 2 --sizes 8,64M)
  set_tests_properties(simulate PROPERTIES PASS_REGULAR_EXPRESSION "67108864 +[0-9.]+ +[0-9.]+  [a-z]")
endif()
