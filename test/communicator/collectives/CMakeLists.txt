# Working out and comparing the right answers takes a good deal of arithmetic, so unlike the tests it
# is optimised, and not sanitized. It must round each product by itself, as the library does.
add_library(wigwag_reference STATIC ../../support/reference.cc scenario.cc)
target_compile_options(wigwag_reference PRIVATE -O1 -ffp-contract=off -fno-sanitize=all)
target_link_libraries(wigwag_reference PUBLIC wigwag_test_support)

wigwag_add_test(collectives SHARDS 3
  SOURCES accuracy_test.cc shm_buffer_test.cc arguments_test.cc collectives_test.cc
    narrow_floats_test.cc on_demand_test.cc property_test.cc single_copy_test.cc
  USES reference test_support)

# A sanitizer has its own operator new, and memory that grows with the buffers.
if(NOT WIGWAG_SANITIZE)
  wigwag_add_test(memory SOURCES memory_test.cc USES test_support)
  set_tests_properties(memory PROPERTIES RUN_SERIAL ON)
endif()
