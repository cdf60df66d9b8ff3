wigwag_add_part(transport
  SOURCES
    connect/acceptor.cc connect/addresses.cc connect/dial.cc connect/endpoint.cc
    connect/framed_socket.cc connect/handshake.cc connect/poller.cc
    connect/socket_stream.cc connect/status_clients.cc
    connect/tcp_socket.cc connect/tls.cc doorbell.cc
    mesh/control_channel.cc mesh/data_channel.cc mesh/idle_connection.cc mesh/mesh.cc
    mesh/mesh_peer.cc mesh/outage.cc providers.cc resume/frame_reader.cc resume/frame_writer.cc
    resume/rate_meter.cc resume/resend_buffer.cc
    resume/resumable_link.cc shm/shm_provider.cc tcp/stripe_balancer.cc
    tcp/striped_link.cc tcp/tcp_link.cc tcp/tcp_provider.cc
  USES core)

target_link_libraries(wigwag_transport PRIVATE OpenSSL::SSL)
add_subdirectory(verbs)
