# The GPU kernels under an emulator. Nothing here is part of a release.

find_package(Boost REQUIRED COMPONENTS context)

# Metal's source has attributes and a pragma that mean nothing here. Its fused multiply-adds and
# f16 would be slow without instructions of their own.
set(metal_options -Wno-attributes -Wno-unknown-pragmas)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND metal_options -mavx2 -mfma -mf16c)
endif()
set_source_files_properties(metal/kernels.cpp PROPERTIES COMPILE_OPTIONS "${metal_options}"
  INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/metal;${KVATTN_METAL_BUILT}")

# The scheduler and the matrix unit touch a kernel's memory only by memcpy and memset, which
# AddressSanitizer checks from any code.
set_source_files_properties(group.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=address")

function(add_emulator name type)
  add_library(${name} ${type} EXCLUDE_FROM_ALL amd.cpp group.cpp metal/driver.cpp metal/kernels.cpp
              nvidia.cpp runtime.cpp)
  target_link_libraries(${name} PUBLIC kvattn_internal PRIVATE Boost::context)
  target_compile_options(${name} PRIVATE -O2 -fno-strict-aliasing)
endfunction()

# ---- emulated/lib: the products over the emulator, and a stand-in for llama.cpp's GPU ----

add_emulator(kvattn_emulator SHARED)

add_library(ggml-kvattn-emulated MODULE EXCLUDE_FROM_ALL modules.cpp ${KVATTN_OBJECTS_BUT_MODULES})
target_link_libraries(ggml-kvattn-emulated PRIVATE kvattn_plugin kvattn_emulator)
set_target_properties(ggml-kvattn-emulated PROPERTIES OUTPUT_NAME ggml-kvattn)

add_library(ggml-stand-in MODULE EXCLUDE_FROM_ALL stand_in.cpp)
target_include_directories(ggml-stand-in PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ggml-stand-in PRIVATE kvattn_emulator ${CMAKE_DL_LIBS})

add_executable(kvattn_emulated_cli EXCLUDE_FROM_ALL modules.cpp ${KVATTN_OBJECTS_BUT_MODULES})
target_link_libraries(kvattn_emulated_cli PRIVATE kvattn_commands kvattn_emulator)
set_target_properties(kvattn_emulated_cli PROPERTIES OUTPUT_NAME kvattn)

add_library(kvattn_emulated_library SHARED EXCLUDE_FROM_ALL modules.cpp ${KVATTN_OBJECTS_BUT_MODULES})
target_link_libraries(kvattn_emulated_library PRIVATE kvattn_emulator)
set_target_properties(kvattn_emulated_library PROPERTIES OUTPUT_NAME kvattn SOVERSION ${PROJECT_VERSION_MAJOR})

set(products kvattn_emulator kvattn_emulated_library ggml-kvattn-emulated ggml-stand-in kvattn_emulated_cli)
set_target_properties(${products} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated/lib
                                             RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated/bin)
add_custom_target(emulated DEPENDS ${products})

# ---- The tests, under AddressSanitizer, and the host's side under UndefinedBehaviorSanitizer too ----

add_emulator(kvattn_sanitized_emulator STATIC)
target_compile_options(kvattn_sanitized_emulator PRIVATE -fsanitize=address -g1)
target_link_options(kvattn_sanitized_emulator INTERFACE -fsanitize=address,undefined)
set_target_properties(kvattn_sanitized_emulator PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

get_target_property(sources kvattn_common SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_library(kvattn_sanitized_common OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(kvattn_sanitized_common PRIVATE kvattn_internal)
target_compile_definitions(kvattn_sanitized_common PRIVATE $<TARGET_PROPERTY:kvattn_common,COMPILE_DEFINITIONS>)
target_compile_options(kvattn_sanitized_common PRIVATE -Og -g1 -w -fsanitize=address,undefined
                       -fno-sanitize-recover=all)
set_target_properties(kvattn_sanitized_common PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
kvattn_join_sources(kvattn_sanitized_common)

list(TRANSFORM KVATTN_OBJECTS_BUT_MODULES REPLACE kvattn_common kvattn_sanitized_common OUTPUT_VARIABLE objects)
add_executable(kvattn_gpu_tests EXCLUDE_FROM_ALL emulator_test.cpp metal/host_test.cpp modules.cpp ${objects})
target_link_libraries(kvattn_gpu_tests PRIVATE kvattn_test_cases kvattn_test_support kvattn_sanitized_emulator)

function(add_gpu_test name filter)
  add_test(NAME gpu.${name} COMMAND kvattn_gpu_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(gpu.${name} PROPERTIES LABELS gpu TIMEOUT 3600 ENVIRONMENT "${ARGN}")
endfunction()

set(slow_tests "*ErrorDoesNotGrow*:*ABatchOf65536*:*QuietChannels*")

# A run takes each format as K and as V, and one in `stride` of the other cases.
function(add_target_test name target order stride suites)
  list(TRANSFORM suites APPEND .*/${target})
  list(JOIN suites : filter)
  add_gpu_test(${name} "${filter}-${slow_tests}" KVATTN_EMULATOR_ORDER=${order} KVATTN_CASE_STRIDE=${stride})
endfunction()

# The suites left out of these differ only with the width of a wave, or not at all.
set(kernel_suites Ggml Gpu Masks Minifloats Numbers Ragged)
add_target_test(cuda_mma cuda_mma forward 9 *)
add_target_test(hip_wmma11 hip_wmma11 backward 5 "${kernel_suites};Layout")
add_target_test(hip_wmma12 hip_wmma12 shuffled 7 "${kernel_suites}")
add_target_test(hip_mfma hip_mfma forward 5 "${kernel_suites};Cache;Encoders;Merge")
add_target_test(metal_shuffled metal_simdgroup shuffled 9 *)
add_target_test(metal_backward metal_simdgroup backward 5 Gpu)
# The other suites reach the tiled kernel through the other targets, with precision exact.
add_target_test(cuda_tiled cuda_tiled backward 3 Gpu)
add_target_test(hip_tiled hip_tiled shuffled 3 Gpu)
add_gpu_test(emulator "Emulator.*")
add_gpu_test(metal_host "Metal.*")
foreach(units 48 132 304)
  add_gpu_test(units_${units} Emulator.WorkspaceIsFlat* KVATTN_EMULATOR_UNITS=${units})
endforeach()
