# Makes fold_source.cc, which holds the kernel of a user's reduction as text, for NVRTC.

set(fold_text "")
foreach(file protocol/strided.h protocol/reduce_task.h kernels/fold.cuh)
  file(READ ${file} text)
  string(APPEND fold_text "${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()
string(REGEX REPLACE "#(pragma once|include [^\n]*)" "" fold_text "${fold_text}")
file(CONFIGURE OUTPUT fold_source.cc @ONLY CONTENT [[
namespace wigwag::detail::gpu::runtime {
extern const char* const kFoldSource;
const char* const kFoldSource = R"source(@fold_text@)source";
}
]])
