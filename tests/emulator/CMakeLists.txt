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

# ---- The tests, under AddressSanitizer ----

add_emulator(kvattn_sanitized_emulator STATIC)
target_compile_options(kvattn_sanitized_emulator PRIVATE -fsanitize=address -g1)
target_link_options(kvattn_sanitized_emulator INTERFACE -fsanitize=address)
set_target_properties(kvattn_sanitized_emulator PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(kvattn_gpu_tests EXCLUDE_FROM_ALL emulator_test.cpp metal/host_test.cpp modules.cpp
               ${KVATTN_OBJECTS_BUT_MODULES})
target_link_libraries(kvattn_gpu_tests PRIVATE kvattn_test_cases kvattn_test_support kvattn_sanitized_emulator)

function(add_gpu_test name filter)
  add_test(NAME gpu.${name} COMMAND kvattn_gpu_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(gpu.${name} PROPERTIES LABELS gpu TIMEOUT 3600 ENVIRONMENT "${ARGN}")
endfunction()

set(slow_tests "*ErrorDoesNotGrow*:*ABatchOf65536*:*QuietChannels*")
set(orders forward backward shuffled)
foreach(target cuda_mma hip_wmma11 hip_wmma12 hip_mfma cuda_tiled hip_tiled)
  list(POP_FRONT orders order)
  list(APPEND orders ${order})
  # The other suites reach the tiled kernel through the other targets, with precision exact.
  set(suites *)
  if(target MATCHES tiled)
    set(suites Gpu.*)
  endif()
  add_gpu_test(${target} "${suites}/${target}-${slow_tests}" KVATTN_EMULATOR_ORDER=${order})
endforeach()
foreach(order backward shuffled)
  add_gpu_test(metal_${order} "*/metal_simdgroup-${slow_tests}" KVATTN_EMULATOR_ORDER=${order})
endforeach()
add_gpu_test(emulator "Emulator.*")
add_gpu_test(metal_host "Metal.*")
foreach(units 48 132 304)
  add_gpu_test(units_${units} Emulator.WorkspaceIsFlat* KVATTN_EMULATOR_UNITS=${units})
endforeach()
