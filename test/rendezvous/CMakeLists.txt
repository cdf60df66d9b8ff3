add_library(wigwag_rendezvous_fixtures STATIC fixtures.cc)
target_compile_options(wigwag_rendezvous_fixtures PRIVATE -O0)
target_link_libraries(wigwag_rendezvous_fixtures PUBLIC wigwag_rendezvous GTest::gtest)

wigwag_add_test(rendezvous USES rendezvous_fixtures SOURCES
  job_test.cc
  meeting_test.cc
  sockets_test.cc
  stores_test.cc
  tcp_store_test.cc)

wigwag_add_fuzzer(store SOURCES
  core/file_descriptor.cc
  core/proof.cc
  core/system.cc
  rendezvous/noticeboard.cc
  rendezvous/store_protocol.cc
  test/rendezvous/store_fuzzer.cc)
