wigwag_add_test(core USES core SOURCES
  ../support/test_clock.cc
  caches_test.cc
  cipher_test.cc
  escape_test.cc
  hmac_test.cc
  options_test.cc
  reducer_test.cc
  reference_arithmetic.cc
  socket_test.cc
  system_test.cc
  traits_test.cc
  wait_test.cc)
