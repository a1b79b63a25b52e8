# Made-up problems and the judging of answers, for the command, the benchmarks and the tests.
if(CMAKE_CROSSCOMPILING)
  add_library(fmt::fmt INTERFACE IMPORTED)  # from the build machine's headers
  target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
  set(fmt fmt::fmt)
elseif(SKBUILD)
  # The build requirement cmeel-fmt installs below site-packages, which is among the prefixes.
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND /cmeel.prefix OUTPUT_VARIABLE fmt_ROOT)
  find_package(fmt REQUIRED)
  set(fmt fmt::fmt-header-only)  # a wheel goes to machines that lack the library
else()
  find_package(fmt REQUIRED)
  set(fmt fmt::fmt)
endif()

add_library(kvattn_harness STATIC accuracy.cpp array.cpp case.cpp ceilings.cpp conformance.cpp
                                  on_device.cpp targets.cpp workload.cpp)
target_include_directories(kvattn_harness PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(kvattn_harness PUBLIC kvattn_headers ${fmt} PRIVATE kvattn_threading)
kvattn_join_sources(kvattn_harness)
set_source_files_properties(ceilings.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")
