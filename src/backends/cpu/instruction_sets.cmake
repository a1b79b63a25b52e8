# An object library of kernels for each instruction set, kvattn_<name>, and the choice among them.
# Sets that are not chosen keep their objects, so changing the choice compiles nothing twice.

# Least demanding first: of an inline function that several objects hold, the linker keeps the
# first copy.
set(all_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND all_sets avx2 avxvnni avx512bw avx512)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avxvnni_flags ${avx2_flags} -mavxvnni)
  set(avx512bw_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_flags ${avx512bw_flags} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND all_sets neon dotprod i8mm)
  if(APPLE)
    # The baseline is the M1, which has dotprod. zig does not understand -march.
    set(i8mm_flags "SHELL:-Xclang -target-feature -Xclang +i8mm")
  else()
    set(dotprod_flags -march=armv8.2-a+dotprod)
    set(i8mm_flags -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()

set(slowest_first ${all_sets})
list(REVERSE slowest_first)
foreach(isa ${slowest_first})
  add_library(kvattn_${isa} OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/isa/${isa}.cpp)
  target_compile_options(kvattn_${isa} PRIVATE ${${isa}_flags} ${KVATTN_KERNEL_OPTIONS})
  target_link_libraries(kvattn_${isa} PRIVATE kvattn_internal)
endforeach()

# The table through which a library finds the sets that it is linked with.
function(kvattn_add_set_table name)
  list(TRANSFORM ARGN REPLACE .+ "\"\\0\"")
  list(JOIN ARGN , names)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/instruction_sets.cpp)
  target_compile_definitions(${name} PRIVATE KVATTN_BUILT_SETS=${names})
  target_link_libraries(${name} PRIVATE kvattn_internal)
endfunction()

# Asked at each configuration, since a build directory may move to another machine.
function(kvattn_find_native_set result)
  if(CMAKE_CROSSCOMPILING)
    message(FATAL_ERROR "KVATTN_INSTRUCTION_SETS cannot be native in a cross build")
  endif()
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  try_run(status compiled SOURCES ${here}/native.cpp ${here}/instruction_sets.cpp ${here}/processor.cpp
          COMPILE_DEFINITIONS -DKVATTN_BUILT_SETS= CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/src
          NO_CACHE COMPILE_OUTPUT_VARIABLE log RUN_OUTPUT_VARIABLE name)
  if(NOT compiled OR NOT status EQUAL 0)
    message(FATAL_ERROR "Cannot tell which instruction set this processor has:\n${log}${name}")
  endif()
  set(${result} ${name} PARENT_SCOPE)
endfunction()

set(chosen portable)
foreach(isa ${KVATTN_INSTRUCTION_SETS})
  if(isa STREQUAL native)
    kvattn_find_native_set(isa)
  elseif(NOT isa MATCHES "^all$" AND NOT isa IN_LIST all_sets)
    message(FATAL_ERROR "KVATTN_INSTRUCTION_SETS has ${isa}; choose from all;native;${all_sets}")
  endif()
  list(APPEND chosen ${isa})
endforeach()
set(KVATTN_BUILT_SETS ${all_sets})
if(KVATTN_INSTRUCTION_SETS AND NOT all IN_LIST chosen)
  list(JOIN chosen | chosen)
  list(FILTER KVATTN_BUILT_SETS INCLUDE REGEX "^(${chosen})$")
endif()
kvattn_add_set_table(kvattn_sets ${KVATTN_BUILT_SETS})
