wigwag_add_test(transport SOURCES fault_test.cc link_test.cc mesh_test.cc USES transport)
