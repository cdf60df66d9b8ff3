# In a project of your own, start with find_package(wigwag REQUIRED).
function(wigwag_add_example name)
  add_executable(example_${name} ${name}.cc)
  set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(example_${name} PRIVATE wigwag::wigwag ${ARGN})
endfunction()

wigwag_add_example(allreduce)
wigwag_add_example(survive)
wigwag_add_example(threads)
if(TARGET wigwag::cuda)
  wigwag_add_example(gpu_graph wigwag::cuda)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  wigwag_add_example(from_mpi MPI::MPI_CXX)
endif()

include(CheckLanguage)
check_language(C)
if(WIGWAG_SANITIZE OR NOT CMAKE_C_COMPILER) # the sanitizers are set up for C++ only
  return()
endif()

enable_language(C)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wpedantic;$<$<BOOL:${WIGWAG_WERROR}>:-Werror>>")
add_executable(example_from_c from_c.c)
set_target_properties(example_from_c PROPERTIES OUTPUT_NAME from_c)
target_link_libraries(example_from_c PRIVATE wigwag::wigwag)

find_program(WIGWAG_GFORTRAN gfortran)
if(WIGWAG_GFORTRAN)
  set(CMAKE_Fortran_COMPILER ${WIGWAG_GFORTRAN} CACHE FILEPATH "Fortran compiler")
  enable_language(Fortran)
  add_executable(example_from_fortran from_fortran.f90 from_fortran_section.c)
  set_target_properties(example_from_fortran PROPERTIES OUTPUT_NAME from_fortran)
  target_link_libraries(example_from_fortran PRIVATE wigwag::wigwag)
  # The C half needs this Fortran compiler's <ISO_Fortran_binding.h>.
  execute_process(COMMAND ${CMAKE_Fortran_COMPILER} -print-file-name=include
    OUTPUT_VARIABLE fortran_headers OUTPUT_STRIP_TRAILING_WHITESPACE)
  set_property(SOURCE from_fortran_section.c PROPERTY COMPILE_OPTIONS -idirafter${fortran_headers})
endif()
wigwag_report(Fortran WIGWAG_GFORTRAN "the example" "no (needs gfortran)")
