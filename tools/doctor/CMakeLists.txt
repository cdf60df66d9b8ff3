# It reports on the library's insides, so it links the parts and not libwigwag, which hides them.
add_executable(wigwag-doctor gpus.cc main.cc probe.cc survey.cc)
target_compile_options(wigwag-doctor PRIVATE -O1)
target_compile_definitions(wigwag-doctor PRIVATE WIGWAG_HAS_CUDA=$<TARGET_EXISTS:wigwag_cuda>)
target_link_libraries(wigwag-doctor PRIVATE wigwag_communicator)
install(TARGETS wigwag-doctor)
