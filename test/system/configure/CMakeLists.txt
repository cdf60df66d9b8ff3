if(NOT WIGWAG_SANITIZE) # the plain build has the same test
  add_test(NAME configure_leaves_out_what_is_broken COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/broken.sh
    ${CMAKE_COMMAND} ${PROJECT_SOURCE_DIR} -G ${CMAKE_GENERATOR}
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -Dfmt_DIR=${fmt_DIR} "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}")
  set_tests_properties(configure_leaves_out_what_is_broken PROPERTIES LABELS slow TIMEOUT 300)
endif()
