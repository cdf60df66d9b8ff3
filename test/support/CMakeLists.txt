add_library(wigwag_test_support STATIC chaos.cc processes.cc ranks.cc reset_connections.cc
  test_clock.cc)
target_compile_options(wigwag_test_support PRIVATE -O1)
target_link_libraries(wigwag_test_support PUBLIC wigwag_communicator GTest::gtest)
