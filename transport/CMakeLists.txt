wigwag_add_part(transport
  SOURCES
    acceptor.cc addresses.cc channel.cc dial.cc endpoint.cc handshake.cc mesh.cc mesh_peer.cc poller.cc
    shm/doorbell.cc shm/shm_link.cc tcp/listeners.cc tcp/tcp_link.cc tcp/tcp_socket.cc
  USES core)
