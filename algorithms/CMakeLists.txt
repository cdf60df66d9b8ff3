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
