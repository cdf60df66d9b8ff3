# What `cmake --install` puts under the prefix, and the package that find_package(wigwag) reads.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/wigwag)

set(WIGWAG_HAS_CUDA OFF CACHE INTERNAL "Whether the GPU collectives are built")
set(unbuilt_headers REGEX "/wigwag/cuda(\\.h)?$" EXCLUDE)
if(TARGET wigwag_cuda)
  set_property(CACHE WIGWAG_HAS_CUDA PROPERTY VALUE ON)
  set(unbuilt_headers "")
endif()

install(DIRECTORY include/wigwag DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${unbuilt_headers})
install(TARGETS wigwag EXPORT wigwagTargets)
install(EXPORT wigwagTargets NAMESPACE wigwag:: DESTINATION ${package_dir})
# In a file of its own, so that a program with host buffers needs no CUDA Toolkit.
if(WIGWAG_HAS_CUDA)
  install(TARGETS wigwag_cuda EXPORT wigwagCudaTargets)
  install(EXPORT wigwagCudaTargets NAMESPACE wigwag:: DESTINATION ${package_dir})
endif()

configure_package_config_file(cmake/wigwagConfig.cmake.in wigwagConfig.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(wigwagConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/wigwagConfig.cmake ${PROJECT_BINARY_DIR}/wigwagConfigVersion.cmake
  cmake/FindISAL.cmake DESTINATION ${package_dir})
