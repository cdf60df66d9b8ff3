wigwag_add_test(core USES core SOURCES
  options_test.cc
  reducer_test.cc
  reference_arithmetic.cc
  system_test.cc)
