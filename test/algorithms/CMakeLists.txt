wigwag_add_test(algorithms USES analysis SOURCES
  schedules_test.cc
  verifier_test.cc)
target_compile_definitions(algorithms_test PRIVATE WIGWAG_SANITIZED=$<BOOL:${WIGWAG_SANITIZE}>)
