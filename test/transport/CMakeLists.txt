wigwag_add_test(transport USES transport
  SOURCES fault_test.cc link_contract.cc link_test.cc mesh_test.cc)

# Linking this defines WIGWAG_CERTIFICATES, the folder that they lie in, if TLS can be tested.
add_library(wigwag_test_certificates INTERFACE)
target_link_libraries(transport_test PRIVATE wigwag_test_certificates)
find_program(WIGWAG_OPENSSL_PROGRAM openssl)
if(WIGWAG_HAS_TLS AND WIGWAG_OPENSSL_PROGRAM)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/certificates)
  add_custom_command(OUTPUT ${folder}/rank.pem DEPENDS make-certificates
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/make-certificates ${folder})
  add_custom_target(test_certificates DEPENDS ${folder}/rank.pem)
  add_dependencies(wigwag_test_certificates test_certificates)
  target_compile_definitions(wigwag_test_certificates INTERFACE WIGWAG_CERTIFICATES="${folder}/")
  target_sources(transport_test PRIVATE tls_test.cc)
else()
  add_test(NAME tls COMMAND ${CMAKE_COMMAND} -E echo "skipped: no OpenSSL library or program")
  set_tests_properties(tls PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()

wigwag_add_fuzzer(mesh SOURCES test/transport/mesh_fuzzer.cc
  core/file_descriptor.cc core/log.cc core/proof.cc core/shared_memory.cc core/socket.cc
  core/socket_address.cc core/system.cc
  transport/acceptor.cc transport/addresses.cc transport/channel.cc transport/conduit.cc
  transport/dial.cc transport/endpoint.cc transport/handshake.cc transport/mesh_peer.cc
  transport/poller.cc transport/shm/shm_link.cc transport/tcp/listeners.cc transport/tcp/shares.cc
  transport/tcp/striped_link.cc transport/tcp/striping.cc transport/tcp/tcp_link.cc
  transport/tcp/tcp_socket.cc transport/verbs/device_absent.cc transport/verbs/direct.cc
  transport/verbs/negotiation.cc transport/verbs/pins.cc transport/verbs/ports.cc
  transport/verbs/rdma.cc transport/verbs/ring_pool.cc transport/verbs/verbs_link.cc
  transport/verbs/wire.cc)
