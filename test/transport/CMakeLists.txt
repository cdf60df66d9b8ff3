wigwag_add_test(transport USES transport
  SOURCES fault_test.cc link_contract.cc link_test.cc mesh_test.cc witness_test.cc)
wigwag_add_test(provider USES test_support SHARDS 2
  SOURCES faulty_provider.cc healing_contract.cc healing_test.cc provider_test.cc)

# Linking this defines WIGWAG_CERTIFICATES, the folder that they lie in, if TLS can be tested.
add_library(wigwag_test_certificates INTERFACE)
target_link_libraries(transport_test PRIVATE wigwag_test_certificates)
target_link_libraries(provider_test PRIVATE wigwag_test_certificates)
find_program(WIGWAG_OPENSSL_PROGRAM openssl)
if(WIGWAG_OPENSSL_PROGRAM)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/certificates)
  add_custom_command(OUTPUT ${folder}/rank.pem DEPENDS make-certificates
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/make-certificates ${folder})
  add_custom_target(test_certificates DEPENDS ${folder}/rank.pem)
  add_dependencies(wigwag_test_certificates test_certificates)
  target_compile_definitions(wigwag_test_certificates INTERFACE WIGWAG_CERTIFICATES="${folder}/")
  target_sources(transport_test PRIVATE tls_test.cc)
else()
  add_test(NAME tls COMMAND ${CMAKE_COMMAND} -E echo "skipped: no openssl program")
  set_tests_properties(tls PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()

wigwag_add_fuzzer(mesh SOURCES test/transport/mesh_fuzzer.cc
  core/crypto/checksum.cc core/escape.cc core/crypto/hmac.cc core/log.cc core/os/file_descriptor.cc core/os/shared_memory.cc
  core/os/socket.cc core/os/socket_address.cc core/os/system.cc transport/connect/acceptor.cc
  transport/connect/addresses.cc transport/connect/dial.cc transport/connect/endpoint.cc
  transport/connect/framed_socket.cc transport/connect/handshake.cc transport/connect/poller.cc
  transport/connect/socket_stream.cc transport/connect/tcp_socket.cc transport/connect/tls.cc
  transport/mesh/control_channel.cc transport/mesh/data_channel.cc
  transport/mesh/idle_connection.cc transport/mesh/outage.cc transport/resume/frame_reader.cc
  transport/resume/frame_writer.cc transport/resume/resend_buffer.cc
  transport/resume/rate_meter.cc transport/resume/resumable_link.cc
  transport/mesh/mesh_peer.cc transport/providers.cc transport/shm/shm_provider.cc
  transport/tcp/stripe_balancer.cc transport/tcp/striped_link.cc transport/tcp/tcp_link.cc
  transport/tcp/tcp_provider.cc transport/verbs/device_absent.cc transport/verbs/direct.cc
  transport/verbs/memory_registry.cc transport/verbs/ports.cc transport/verbs/rdma_ring.cc
  transport/verbs/ring_pool.cc transport/verbs/verbs_connector.cc transport/verbs/verbs_provider.cc
  transport/verbs/connect_threads.cc transport/verbs/verbs_link.cc)
