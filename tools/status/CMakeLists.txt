add_executable(wigwag-status main.cc)
target_link_libraries(wigwag-status PRIVATE wigwag::wigwag fmt::fmt)
install(TARGETS wigwag-status)
