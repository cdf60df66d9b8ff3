# The extension module of the Python package. pip drives this; see pyproject.toml.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# The module must be built against the torch that it will run with. If pip has isolated the build,
# which it does through these two variables, the second try looks past that.
foreach(unisolate "" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env ${unisolate} ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/find_torch.py
    OUTPUT_VARIABLE torch)
  if(torch)
    break()
  endif()
endforeach()
if(NOT torch)
  message(FATAL_ERROR "wigwag is built against the installed torch, and ${Python_EXECUTABLE} has none. "
    "Install torch, then run: pip install --no-build-isolation .")
endif()
list(POP_FRONT torch torch_root torch_version torch_cuda)
if(torch_version VERSION_LESS 2.11)
  message(FATAL_ERROR "wigwag needs torch 2.11 or later, but ${torch_root} is ${torch_version}")
endif()

Python_add_library(wigwag_python MODULE WITH_SOABI
  backend/c10d/backend.cc backend/c10d/collectives.cc backend/c10d/future.cc backend/c10d/torch_group.cc
  backend/c10d/torch_op.cc backend/c10d/sparse.cc backend/c10d/staging.cc backend/c10d/work.cc
  backend/host/call_order.cc backend/host/callback.cc
  backend/host/host_backend.cc backend/host/host_work.cc backend/host/thread_pool.cc
  backend/interpreter/ctrl_c.cc backend/interpreter/error_log.cc backend/interpreter/errors.cc
  backend/interpreter/exit.cc backend/interpreter/interpreter.cc backend/module.cc)
if(TARGET wigwag::cuda AND torch_cuda)
  set(with_cuda True)
  target_sources(wigwag_python PRIVATE
    backend/cuda/cuda_backend.cc backend/cuda/cuda_failures.cc backend/cuda/cuda_gates.cc
    backend/cuda/cuda_p2p.cc backend/cuda/cuda_payload.cc backend/cuda/cuda_timeouts.cc
    backend/cuda/cuda_work.cc backend/cuda/flags.cc)
  target_link_libraries(wigwag_python PRIVATE wigwag::cuda)
else()
  set(with_cuda False)
  target_sources(wigwag_python PRIVATE backend/cuda/no_cuda.cc)
endif()
wigwag_report(Python with_cuda "for torch ${torch_version}" "for torch ${torch_version}, CPU tensors only")

# torch's headers take most of the time, so all files share one reading of them. Its libraries are
# loaded before the module is, so it needs no path to them.
set_target_properties(wigwag_python PROPERTIES
  OUTPUT_NAME _C UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 INSTALL_RPATH "" INSTALL_RPATH_USE_LINK_PATH OFF)
target_compile_options(wigwag_python PRIVATE $<$<CONFIG:Release>:-O2>)
target_compile_definitions(wigwag_python PRIVATE USE_DISTRIBUTED)
target_include_directories(wigwag_python PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(wigwag_python SYSTEM PRIVATE
  ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)
target_link_libraries(wigwag_python PRIVATE wigwag::wigwag
  ${torch_root}/lib/libtorch_python.so ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libc10.so)
target_link_options(wigwag_python PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--as-needed)

# A target of its own, because torch's headers include another fmt.
add_library(wigwag_python_fmt OBJECT backend/own_fmt.cc)
target_link_libraries(wigwag_python_fmt PRIVATE fmt::fmt-header-only)
target_link_libraries(wigwag_python PRIVATE wigwag_python_fmt)

configure_file(build_info.py.in _build_info.py @ONLY)
install(TARGETS wigwag_python LIBRARY DESTINATION wigwag COMPONENT python)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build_info.py DESTINATION wigwag COMPONENT python)
