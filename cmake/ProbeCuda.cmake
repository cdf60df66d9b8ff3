# For wigwag_probe. Fails unless there is a CUDA Toolkit whose nvcc takes the host's compiler, the
# architectures and C++20.

include(${CMAKE_CURRENT_LIST_DIR}/../gloo_cuda/Toolkit.cmake)
if(NOT CMAKE_CUDA_COMPILER_LOADED OR NOT TARGET CUDA::cudart_static)
  message(FATAL_ERROR "Found no CUDA Toolkit of version 12.0 or later, with nvcc and cudart_static")
endif()

if(NOT compiles)
  try_compile(compiles
    SOURCE_FROM_CONTENT program.cu "#include <span>\nint main() { return std::span<int>().size(); }"
    COMPILE_DEFINITIONS -std=c++20 LINK_LIBRARIES CUDA::cudart_static OUTPUT_VARIABLE output)
endif()
if(NOT compiles)
  message(FATAL_ERROR "nvcc cannot build a C++20 program:\n${output}")
endif()
