wigwag_add_part(algorithms USES core SOURCES
  cost.cc
  direct.cc
  doubling.cc
  effort.cc
  hierarchy.cc
  hosts.cc
  methods.cc
  ring.cc
  schedule_builder.cc
  selection.cc
  trees.cc)

# All ranks must choose alike, so costs have to round alike on every processor.
target_compile_options(wigwag_algorithms PRIVATE -ffp-contract=off)

# The verifier and the simulator serve tests and tools, and stay out of libwigwag.
add_library(wigwag_analysis STATIC EXCLUDE_FROM_ALL
  analysis/rules.cc
  analysis/simulator.cc
  analysis/verifier.cc)
target_link_libraries(wigwag_analysis PUBLIC wigwag_algorithms)
