# Only the sanitize preset builds it, but clang-tidy reads it from any.
add_executable(kvattn_fuzzer EXCLUDE_FROM_ALL attention.cpp cache.cpp main.cpp operand.cpp rows.cpp saved.cpp)
target_link_libraries(kvattn_fuzzer PRIVATE kvattn_harness kvattn_static)
target_link_options(kvattn_fuzzer PRIVATE -fsanitize=fuzzer)
kvattn_join_sources(kvattn_fuzzer)

if(CMAKE_CXX_FLAGS MATCHES -fsanitize=address)
  # The host's code guides it. Counting in the kernels would only slow them.
  foreach(guide kvattn_common kvattn_fuzzer)
    target_compile_options(${guide} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
  endforeach()
  set_target_properties(kvattn_fuzzer PROPERTIES EXCLUDE_FROM_ALL OFF)
  add_test(NAME fuzz COMMAND kvattn_fuzzer --sample)
endif()
