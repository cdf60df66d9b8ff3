wigwag_add_part(rendezvous USES core SOURCES
  meeting.cc
  memory_store.cc
  noticeboard.cc
  patience.cc)
