# The tests that QEMU's user mode can run in a few minutes, for a cross-compiled build.
# docs/testing.md says why the others are left out.

# wigwag_emulate(NAME [WITHOUT gtest-pattern...])
#
# The CTest test emulated_NAME, which runs the cases of NAME_test that match no pattern.
function(wigwag_emulate name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "WITHOUT")
  list(JOIN test_WITHOUT : patterns)
  add_test(NAME emulated_${name} COMMAND ${name}_test --gtest_brief=1 --gtest_filter=*-${patterns})
  set_tests_properties(emulated_${name} PROPERTIES LABELS emulated TIMEOUT 1800)
endfunction()

# QEMU cannot run these.
set(needs_madv_dontfork SharedMemory.IsUnmappedByItsLastOwnerAndAbsentFromAChild)
set(needs_process_vm_readv SingleCopy.EveryWayIsTried SteppedBroadcast.TheRootTouches*
  SingleCopyMessages.*InMidCopy*)
set(needs_seccomp SingleCopy.CallsAreStaged* SingleCopyMessages.AreStaged* SingleCopyMessages.DoNotAsk*)
set(needs_rlimit_as Limits.OnMemoryAreNamedToEveryRank)
set(needs_tcp_info Stripes.CanBeAddedWhileBytesFlow)

# All other patterns are for cases that take too long.
wigwag_emulate(core WITHOUT ${needs_madv_dontfork})
wigwag_emulate(rendezvous)
wigwag_emulate(transport WITHOUT ${needs_tcp_info})
wigwag_emulate(provider WITHOUT *Chaos* Tls/*)
wigwag_emulate(algorithms WITHOUT Geometry.* Schedules.* Selection.*InTheSimulator)
wigwag_emulate(collectives WITHOUT ${needs_process_vm_readv} ${needs_seccomp}
  SingleCopy.Every* *.CallsAreRightThroughoutATrial Property.* *Ranks.*/6 *Ranks.*/7 *Ranks.*/8 *.SixtyFour*
  *.AreRightWhenCutIntoSlices *.AreRightUnderEveryAlgorithm *.HaveAtMostOneAndAHalf*)
# UnevenHosts has links of both kinds.
wigwag_emulate(communicator WITHOUT ${needs_rlimit_as} ${needs_process_vm_readv} ${needs_seccomp}
  */ShmLinks */Tcp */Tls
  Chaos.* IdleGroups.* LargeSetUp.* ManyGroups.* Pending* SetUpDeaths.* UnusedConnections.*)
wigwag_emulate(c_api WITHOUT Gpu*)
if(TARGET verbs_model)
  wigwag_emulate(verbs WITHOUT Device* Healing.*)
  set_tests_properties(emulated_verbs PROPERTIES
    ENVIRONMENT WIGWAG_TEST_RDMA_MODEL=$<TARGET_FILE:verbs_model>)
endif()
