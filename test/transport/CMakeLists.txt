wigwag_add_test(transport SOURCES fault_test.cc link_contract.cc link_test.cc mesh_test.cc USES transport)
