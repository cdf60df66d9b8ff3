wigwag_add_part(core SOURCES
  file_descriptor.cc
  log.cc
  shared_memory.cc
  system.cc)
