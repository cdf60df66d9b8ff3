# Apart from the tests, so that it is optimised.
add_library(wigwag_control_simulation STATIC
  elastic_programs.cc network.cc programs.cc simulated_mesh.cc simulated_store.cc
  simulation.cc)
target_link_libraries(wigwag_control_simulation PUBLIC wigwag_test_support)

wigwag_add_test(control USES control_simulation SHARDS 2
  SOURCES acknowledgements_test.cc rank_set_test.cc simulated_setup_test.cc simulation_test.cc)
