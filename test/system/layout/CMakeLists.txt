add_test(NAME layout_includes COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/includes.sh ${PROJECT_SOURCE_DIR})
if(BUILD_SHARED_LIBS)
  add_test(NAME layout_exports COMMAND
    bash ${CMAKE_CURRENT_SOURCE_DIR}/exports.sh $<TARGET_FILE:wigwag> ${PROJECT_SOURCE_DIR}/include)
endif()
