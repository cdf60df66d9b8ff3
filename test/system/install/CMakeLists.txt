# A sanitized library links only into sanitized programs.
if(NOT WIGWAG_SANITIZE)
  add_test(NAME install COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install.sh
    ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} $<TARGET_EXISTS:wigwag_cuda> -G ${CMAKE_GENERATOR}
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..)
  set_tests_properties(install PROPERTIES LABELS slow TIMEOUT 600)
endif()
