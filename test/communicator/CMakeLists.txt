wigwag_add_test(communicator USES test_support rendezvous_fixtures test_certificates SHARDS 3
  SOURCES arrays_test.cc chaos_test.cc collective_op_test.cc cost_test.cc deaths_test.cc
    early_exit_test.cc failures_test.cc findings_test.cc groups_test.cc grow_test.cc
    messages_test.cc requests_test.cc setup_deaths_test.cc setup_large_test.cc setup_test.cc
    single_copy_messages_test.cc status_test.cc store_exchange_test.cc unreported_errors_test.cc
    unused_connections_test.cc)

if(WIGWAG_TOOLS)
  add_test(NAME example_survive COMMAND example_survive)
  set_tests_properties(example_survive PROPERTIES TIMEOUT 120
    PASS_REGULAR_EXPRESSION "rank 0 .* died.*(of 3: y = 3.00 x -2.00.*)(of 3: y = 3.00 x -2.00.*)of 3: y = 3.00 x -2.00")
endif()
