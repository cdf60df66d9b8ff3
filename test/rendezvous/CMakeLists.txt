add_library(wigwag_rendezvous_fixtures STATIC fixtures.cc)
target_compile_options(wigwag_rendezvous_fixtures PRIVATE -O0)
target_link_libraries(wigwag_rendezvous_fixtures PUBLIC wigwag_test_support)

wigwag_add_test(rendezvous USES rendezvous_fixtures SOURCES
  job_test.cc
  secret_file_test.cc
  stores_test.cc
  tcp_store_test.cc)

wigwag_add_fuzzer(store SOURCES
  core/os/file_descriptor.cc
  core/crypto/hmac.cc
  core/os/system.cc
  rendezvous/launch/job_identity.cc
  rendezvous/bootstrap/rendezvous_keys.cc
  rendezvous/stores/store_protocol.cc
  test/rendezvous/store_fuzzer.cc)
