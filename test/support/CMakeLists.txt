add_library(wigwag_test_support STATIC chaos.cc processes.cc ranks.cc reset_connections.cc
  test_clock.cc)
target_compile_options(wigwag_test_support PRIVATE -O1)
target_link_libraries(wigwag_test_support PUBLIC wigwag_communicator GTest::gtest)

add_library(wigwag_tsan_exceptions OBJECT EXCLUDE_FROM_ALL tsan_exceptions.cc)
target_link_options(wigwag_tsan_exceptions INTERFACE LINKER:--wrap=__cxa_end_catch
  LINKER:--wrap=_ZNSt15__exception_ptr13exception_ptr10_M_releaseEv LINKER:--wrap=_ZNSt13runtime_errorD2Ev)
