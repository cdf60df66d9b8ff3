wigwag_add_test(verbs LABELS verbs USES test_support
  SOURCES ../faulty_provider.cc ../healing_contract.cc ../link_contract.cc communicator_test.cc
    connector_test.cc fabric.cc failover_test.cc link_test.cc memory_test.cc ports_test.cc)
target_link_libraries(verbs_test PRIVATE ${CMAKE_DL_LIBS})
set_tests_properties(verbs PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT "GTEST_FILTER=-*Model*")

get_property(has_verbs GLOBAL PROPERTY WIGWAG_HAS_VERBS)
if(NOT has_verbs)
  return()
endif()

get_property(has_hwloc GLOBAL PROPERTY WIGWAG_HAS_HWLOC)
if(has_hwloc)
  target_sources(verbs_test PRIVATE locality_test.cc)
endif()

# The same program against a model of libibverbs, which needs no device.
add_library(verbs_model SHARED model/entry_points.cc model/network.cc)
target_include_directories(verbs_model PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(verbs_model SYSTEM PRIVATE ${WIGWAG_VERBS_INCLUDE_DIR})
target_compile_options(verbs_model PRIVATE -O1)
target_link_libraries(verbs_model PRIVATE Threads::Threads)
set_target_properties(verbs_model PROPERTIES
  OUTPUT_NAME ibverbs SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY model CXX_VISIBILITY_PRESET default)
add_dependencies(verbs_test verbs_model)
add_test(NAME verbs_model COMMAND verbs_test --gtest_brief=1 --gtest_filter=-Device*:Healing.*)
add_test(NAME verbs_model_healing COMMAND verbs_test --gtest_brief=1 --gtest_filter=Healing.*)
set_tests_properties(verbs_model verbs_model_healing PROPERTIES
  TIMEOUT 600 ENVIRONMENT WIGWAG_TEST_RDMA_MODEL=$<TARGET_FILE:verbs_model>)

if(NOT WIGWAG_SANITIZE)
  add_test(NAME verbs_guest COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run-in-guest $<TARGET_FILE:verbs_test>)
  set_tests_properties(verbs_guest PROPERTIES
    LABELS "verbs;slow" SKIP_RETURN_CODE 77 TIMEOUT 900 PROCESSORS 2 COST 100)
endif()
