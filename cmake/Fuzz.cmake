# wigwag_add_fuzzer(NAME SOURCES file...)
#
# A libFuzzer program under ASan and UBSan, made by Clang whatever compiles the rest. SOURCES are
# relative to the project's root, and include those of the library that it needs. The test
# NAME_fuzzer_build makes it, and NAME_fuzzer runs it briefly. Both have the labels "fuzz" and "slow".
function(wigwag_add_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 fuzzer "" "" "SOURCES")
  if(WIGWAG_SANITIZE)
    return() # the plain build has the same test
  endif()

  find_program(WIGWAG_FUZZ_COMPILER NAMES clang++-19 clang++)
  set(runtime "")
  if(WIGWAG_FUZZ_COMPILER)
    execute_process(COMMAND ${WIGWAG_FUZZ_COMPILER} -print-resource-dir
      OUTPUT_VARIABLE resources OUTPUT_STRIP_TRAILING_WHITESPACE)
    file(GLOB runtime "${resources}/lib/*/libclang_rt.fuzzer*.a")
  endif()
  if(NOT runtime)
    add_test(NAME ${name}_fuzzer COMMAND ${CMAKE_COMMAND} -E echo "skipped: no Clang with libFuzzer")
    set_tests_properties(${name}_fuzzer PROPERTIES LABELS "fuzz;slow" SKIP_REGULAR_EXPRESSION skipped)
    return()
  endif()

  # One batch for each folder, which takes a fraction of the time.
  set(program ${CMAKE_CURRENT_BINARY_DIR}/${name}_fuzzer)
  list(TRANSFORM fuzzer_SOURCES REPLACE "/.*" "" OUTPUT_VARIABLE folders)
  list(REMOVE_DUPLICATES folders)
  set(batches "")
  foreach(folder ${folders})
    set(lines ${fuzzer_SOURCES})
    list(FILTER lines INCLUDE REGEX "^${folder}/")
    list(TRANSFORM lines REPLACE "^.+$" "#include \"\\0\"\n")
    file(WRITE ${program}_${folder}.cc ${lines})
    list(APPEND batches ${program}_${folder}.cc)
  endforeach()

  # It is never built: it puts the fuzzer's own source where the linter looks for flags.
  list(FILTER fuzzer_SOURCES INCLUDE REGEX "^test/")
  list(TRANSFORM fuzzer_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
  add_library(${name}_fuzzer_source OBJECT EXCLUDE_FROM_ALL ${fuzzer_SOURCES})
  target_link_libraries(${name}_fuzzer_source PRIVATE wigwag_core)

  add_test(NAME ${name}_fuzzer_build COMMAND_EXPAND_LISTS COMMAND ${WIGWAG_FUZZ_COMPILER}
    -std=c++20 -O1 -gline-tables-only -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
    -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
    "-I$<JOIN:$<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>,;-I>"
    ${batches} $<TARGET_LINKER_FILE:fmt::fmt> -Wl,-rpath,$<TARGET_FILE_DIR:fmt::fmt>
    -I${ISAL_INCLUDE_DIR} ${ISAL_LIBRARY} ${OPENSSL_LIBRARIES} -o ${program})
  add_test(NAME ${name}_fuzzer COMMAND ${program} -max_total_time=5 -malloc_limit_mb=64 -verbosity=0)
  set_tests_properties(${name}_fuzzer_build PROPERTIES LABELS "fuzz;slow" FIXTURES_SETUP ${name}_fuzzer)
  set_tests_properties(${name}_fuzzer PROPERTIES LABELS "fuzz;slow" FIXTURES_REQUIRED ${name}_fuzzer)
endfunction()
