# An outside project, which knows Wigwag only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(wigwag 0.1 REQUIRED)
add_executable(host host.cc)
target_link_libraries(host PRIVATE wigwag::wigwag)

if(EXPECT_CUDA)
  find_package(wigwag REQUIRED COMPONENTS cuda)
  add_executable(gpu gpu.cc)
  target_link_libraries(gpu PRIVATE wigwag::cuda)
elseif(TARGET wigwag::cuda)
  message(FATAL_ERROR "wigwag::cuda is offered, but was not built")
endif()
