wigwag_add_test(network
  SOURCES connect_test.cc job.cc lab.cc mesh_test.cc outage_test.cc setup_test.cc status_test.cc
    striping_test.cc
  USES test_support rendezvous_fixtures test_certificates LABELS network SHARDS 4)
# GoogleTest counts a skipped test as passed. Without namespaces, none of these has run.
set_tests_properties(${network_tests} PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")

if(TARGET wigwag-bench)
  add_test(NAME link_rates COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/link-rates $<TARGET_FILE:wigwag-bench>)
  set_tests_properties(link_rates PROPERTIES
    LABELS network SKIP_RETURN_CODE 77 TIMEOUT 300 RUN_SERIAL ON)
endif()
