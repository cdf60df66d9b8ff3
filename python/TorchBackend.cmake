# The torch backend: its source, which is installed, and a build for each of WIGWAG_TORCH_DIRS.
# wigwag/_backend_compiler.py compiles it, here as it does at first use with any other torch.

file(GLOB_RECURSE backend_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/core/*.h ${PROJECT_SOURCE_DIR}/include/*.h library/*.h
  backend/*.cc backend/*.h backend/*.map)
foreach(file ${backend_files})
  cmake_path(GET file PARENT_PATH folder)
  install(FILES ${PROJECT_SOURCE_DIR}/${file} DESTINATION wigwag/backend_source/${folder} COMPONENT python)
endforeach()
list(TRANSFORM backend_files PREPEND ${PROJECT_SOURCE_DIR}/)

set(torch_dirs "")
if(WIGWAG_TORCH_DIRS STREQUAL "AUTO")
  # If pip has isolated the build, which it does through these two variables, the second try looks
  # past that.
  foreach(unisolate "" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
    if(NOT torch_dirs)
      execute_process(
        COMMAND ${CMAKE_COMMAND} -E env ${unisolate} ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/find_torch.py
        OUTPUT_VARIABLE torch_dirs)
    endif()
  endforeach()
elseif(WIGWAG_TORCH_DIRS)
  string(REPLACE ":" ";" torch_dirs "${WIGWAG_TORCH_DIRS}")
endif()

set(compiler ${CMAKE_CURRENT_SOURCE_DIR}/wigwag/_backend_compiler.py)
list(JOIN CMAKE_CXX_COMPILER_LAUNCHER " " launcher)
set(flags "${CMAKE_CXX_FLAGS}")
if(WIGWAG_WERROR)
  string(APPEND flags " -Werror")
endif()

set(versions "")
foreach(torch_dir ${torch_dirs})
  if(NOT EXISTS ${torch_dir}/version.py)
    message(FATAL_ERROR "WIGWAG_TORCH_DIRS names ${torch_dir}, which is not the folder of a torch package")
  endif()
  file(STRINGS ${torch_dir}/version.py version REGEX "^__version__")
  string(REGEX MATCH "[0-9][^'\"]*" version "${version}")
  if(version VERSION_LESS 2.11)
    message(WARNING "The torch backend needs torch 2.11 or later, but ${torch_dir} is ${version}")
    continue()
  endif()
  list(APPEND versions ${version})

  # A folder for each build of torch, since the times of its files do not show an upgrade.
  file(SHA1 ${torch_dir}/version.py build)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/backend-${build})
  add_custom_command(OUTPUT ${output}.done
    COMMAND ${CMAKE_COMMAND} -E env "CXX=${launcher} ${CMAKE_CXX_COMPILER}" "CXXFLAGS=${flags}"
      ${Python_EXECUTABLE} -I ${compiler} --torch ${torch_dir} --source ${PROJECT_SOURCE_DIR}
      --library $<TARGET_FILE_DIR:wigwag>/$<TARGET_FILE_NAME:wigwag> --with-cuda ${with_cuda} --output ${output}
    COMMAND ${CMAKE_COMMAND} -E touch ${output}.done
    DEPENDS ${compiler} ${backend_files}
    COMMENT "Building the backend for torch ${version}" VERBATIM)
  add_custom_target(wigwag_backend_${build} DEPENDS ${output}.done)
  add_dependencies(wigwag_backend_${build} wigwag)
  add_dependencies(wigwag_python wigwag_backend_${build})
  install(DIRECTORY ${output}/ DESTINATION wigwag/backend_prebuilt COMPONENT python)
endforeach()

list(JOIN versions ", " versions)
wigwag_report("torch backend" versions "for torch ${versions}, and at first use for others" "built at first use")
