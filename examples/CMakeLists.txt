foreach(example attend generate)
  add_executable(example_${example} ${example}.c)
  target_link_libraries(example_${example} PRIVATE kvattn m)
  target_compile_options(example_${example} PRIVATE -pedantic)
  set_target_properties(example_${example} PROPERTIES LINKER_LANGUAGE CXX)  # for a sanitizer's runtime
  add_test(NAME example_${example} COMMAND example_${example})
  set_tests_properties(example_${example} PROPERTIES LABELS core)
endforeach()
