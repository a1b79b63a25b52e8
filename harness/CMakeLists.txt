# Made-up problems and the judging of answers, for the command, the benchmarks and the tests.
if(CMAKE_CROSSCOMPILING)
  add_library(fmt::fmt INTERFACE IMPORTED)  # from the build machine's headers
  target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
  set(fmt fmt::fmt)
else()
  find_package(fmt REQUIRED)
  # A wheel goes to machines that lack the library.
  set(fmt $<IF:$<BOOL:${SKBUILD}>,fmt::fmt-header-only,fmt::fmt>)
endif()

add_library(kvattn_harness STATIC accuracy.cpp array.cpp case.cpp ceilings.cpp conformance.cpp
                                  on_device.cpp targets.cpp workload.cpp)
target_include_directories(kvattn_harness PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(kvattn_harness PUBLIC kvattn_headers ${fmt} PRIVATE kvattn_threading)
kvattn_join_sources(kvattn_harness)
set_source_files_properties(ceilings.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")
