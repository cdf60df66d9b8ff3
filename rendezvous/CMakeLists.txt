# Only the headers of hiredis are needed here: the library is loaded when a RedisStore is made.
wigwag_find_header(WIGWAG_HIREDIS_INCLUDE_DIR hiredis/hiredis.h)
set(hiredis_works FALSE)
if(WIGWAG_HIREDIS_INCLUDE_DIR)
  wigwag_try_link(hiredis_works
    "#include <hiredis/hiredis.h>\nint main() { return sizeof &redisFreeCommand; }"
    INCLUDES ${WIGWAG_HIREDIS_INCLUDE_DIR})
endif()
if(hiredis_works)
  set(resp stores/resp.cc)
  set_source_files_properties(stores/resp.cc PROPERTIES
    COMPILE_OPTIONS "-idirafter;${WIGWAG_HIREDIS_INCLUDE_DIR}")
else()
  set(resp stores/resp_absent.cc)
endif()

wigwag_report(hiredis hiredis_works "yes" "no (not found), so no RedisStore")

wigwag_add_part(rendezvous USES core transport SOURCES
  ${resp}
  bootstrap/answers.cc
  bootstrap/rendezvous_keys.cc
  bootstrap/setup_diagnosis.cc
  launch/job.cc
  launch/job_identity.cc
  launch/launcher.cc
  stores/file_store.cc
  stores/memory_store.cc
  stores/on_disconnect_key.cc
  stores/prefix_store.cc
  stores/private_file.cc
  stores/redis_store.cc
  stores/secret_file.cc
  stores/store_client.cc
  stores/store_connection.cc
  stores/store_protocol.cc
  stores/store_server.cc
  stores/tcp_store.cc)
