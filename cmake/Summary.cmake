# The lines that end a configure run: what will be built, and what was left out for lack of what.

# wigwag_report(WHAT CONDITION YES NO)
#
# Adds "WHAT: YES" if the variable named CONDITION is true, and otherwise "WHAT: NO".
function(wigwag_report what condition yes no)
  if(${condition})
    set(text "${yes}")
  else()
    set(text "${no}")
  endif()
  string(SUBSTRING "${what}                " 0 16 label)
  set_property(GLOBAL APPEND_STRING PROPERTY WIGWAG_SUMMARY "\n     ${label}${text}")
endfunction()

function(wigwag_print_summary)
  get_property(lines GLOBAL PROPERTY WIGWAG_SUMMARY)
  message(STATUS "Wigwag ${PROJECT_VERSION}, ${CMAKE_BUILD_TYPE}, "
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}${lines}")
endfunction()
