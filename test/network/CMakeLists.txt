wigwag_add_test(network SOURCES mesh_test.cc lab.cc USES transport LABELS network)
