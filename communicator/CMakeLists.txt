wigwag_add_part(communicator USES core rendezvous transport algorithms SOURCES
  admission.cc
  call/address.cc
  call/call.cc
  call/call_history.cc
  call/call_label.cc
  call/signature.cc
  collectives.cc
  communicator.cc
  context.cc
  control/agreement.cc
  control/allgather.cc
  control/call_probes.cc
  control/diagnosis.cc
  control/gossip.cc
  control/rank_set.cc
  engines/executor.cc
  engines/multi_buffer.cc
  engines/on_demand_executor.cc
  engines/shm_buffer.cc
  engines/shm_operation.cc
  fault/blame.cc
  fault/blocked_callers.cc
  fault/control_exchange.cc
  fault/control_router.cc
  fault/failure.cc
  fault/group_health.cc
  fault/group_health_deaths.cc
  fault/group_health_diagnosis.cc
  fault/shrink_agreement.cc
  group.cc
  grow.cc
  mux/multiplexer.cc
  mux/stream.cc
  p2p/arrays.cc
  p2p/match_queues.cc
  p2p/p2p_endpoint.cc
  p2p/tag_matcher.cc
  p2p/tag_matcher_failures.cc
  progress/call_queue.cc
  progress/call_runner.cc
  progress/completion.cc
  progress/pollable.cc
  progress/progress_engine.cc
  progress/request.cc
  setup/failure_detector.cc
  setup/group_label.cc
  setup/host_check.cc
  setup/member_exchange.cc
  setup/membership.cc
  setup/neighbour_exchange.cc
  setup/peer_info.cc
  setup/roster.cc
  setup/setup.cc
  setup/step_votes.cc
  setup/store_setup.cc
  shrink.cc)

# GCC's generic tuning clears a call's description with `rep stos`, whose start-up costs a small
# call a tenth of its time. This tuning uses plain stores, and no newer instructions.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(wigwag_communicator PRIVATE -mtune=skylake)
endif()
