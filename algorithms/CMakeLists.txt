wigwag_add_part(algorithms USES core SOURCES
  collectives/algorithm_table.cc
  collectives/direct.cc
  collectives/doubling.cc
  collectives/hierarchy.cc
  collectives/ring.cc
  collectives/trees.cc
  cost/cost.cc
  cost/cost_terms.cc
  cost/selection.cc
  hosts.cc
  schedule/schedule_builder.cc)

# All ranks must choose alike, so costs have to round alike on every processor.
target_compile_options(wigwag_algorithms PRIVATE -ffp-contract=off)

# The verifier and the simulator serve tests and tools, and stay out of libwigwag.
add_library(wigwag_analysis STATIC EXCLUDE_FROM_ALL
  analysis/form_checker.cc
  analysis/simulator.cc
  analysis/symbolic_run.cc
  analysis/verifier.cc)
target_link_libraries(wigwag_analysis PUBLIC wigwag_algorithms)
