wigwag_add_test(communicator USES test_support
  SOURCES chaos_test.cc deaths_test.cc failures_test.cc groups_test.cc messages_test.cc)
