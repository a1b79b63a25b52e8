# Runs the tests on instruction sets that this processor may lack.

set_directory_properties(PROPERTIES LABELS emulated)

# Emulation is slow, so it takes a sample of the conformance cases and leaves out the longest tests.
# The sets of a family share all but loads and products, so only one of each gets the other suites.
set(slow_tests *ErrorDoesNotGrow* *ABatchOf65536* *QuietChannels* *Threads.* *ManyCores*)
set(own_code Plans.*/ISA Layout.NothingIsTouched*/ISA Masks.Hidden*/ISA Minifloats.*/ISA
    Numbers.Rounding*/ISA Numbers.ValuesOfAnySize*/ISA)
if(CMAKE_CROSSCOMPILING)
  list(APPEND slow_tests *FourGibibytes*)  # qemu takes real memory for each reserved page
endif()
if(DEFINED ENV{KVATTN_EVERY_CASE})
  set(own_code */ISA Conformance.*)
elseif(CMAKE_CROSSCOMPILING)
  list(APPEND slow_tests *ADraftToken* *ASharpSoftmax* *RememberedByAddress*)
endif()
list(JOIN slow_tests : slow_tests)
list(JOIN own_code : own_code)

# Checks which kernels the library picks, and that they run, on a model of a processor.
function(add_dispatch_test model expected)
  add_test(NAME qemu.${model} COMMAND ${qemu} -cpu ${model} $<TARGET_FILE:kvattn_tests>
                                      --gtest_brief=1 --gtest_filter=Dispatch.*)
  set_tests_properties(qemu.${model} PROPERTIES ENVIRONMENT "KVATTN_ISA=;KVATTN_EXPECTED_ISA=${expected}")
endfunction()

function(add_emulated_test name filter environment)
  add_test(NAME ${name} COMMAND ${ARGN} $<TARGET_FILE:kvattn_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 14400 ENVIRONMENT "${environment}")
endfunction()

set(conformance Dispatch.*:Conformance.*)  # reaches every set
function(add_own_code_test prefix isa environment)
  string(REPLACE ISA ${isa} filter ${own_code})
  add_emulated_test(${prefix}.${isa} ${filter}-${slow_tests} "${environment}" ${ARGN})
endfunction()

if(CMAKE_CROSSCOMPILING)
  set(qemu ${CMAKE_CROSSCOMPILING_EMULATOR})
  add_dispatch_test(max i8mm)
  add_dispatch_test(cortex-a76 dotprod)
  add_dispatch_test(cortex-a72 neon)
  add_emulated_test(max.conformance ${conformance} KVATTN_CASE_STRIDE=11 ${qemu} -cpu max)
  add_emulated_test(max.i8mm */i8mm-${slow_tests} "" ${qemu} -cpu max)
  add_own_code_test(cortex-a76 dotprod "" ${qemu} -cpu cortex-a76)
  add_own_code_test(cortex-a72 neon "" ${qemu} -cpu cortex-a72)
  return()
endif()

find_program(qemu qemu-x86_64 REQUIRED)
add_dispatch_test(Haswell avx2)
add_dispatch_test(Nehalem portable)

# The same library with SIMDe in place of AVX-VNNI and AVX-512, which qemu lacks.
set(emulated_sets avxvnni avx512bw avx512)
list(TRANSFORM emulated_sets REPLACE .+ ${PROJECT_SOURCE_DIR}/src/backends/cpu/isa/\\0.cpp
     OUTPUT_VARIABLE sources)
add_library(kvattn_simde OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(kvattn_simde PRIVATE kvattn_internal)
# -Og takes less than half the time of -O1 to compile.
target_compile_options(kvattn_simde PRIVATE -Og -mavx2 -mfma -mf16c -w -Wno-psabi)
target_compile_definitions(kvattn_simde PRIVATE KVATTN_UNTUNED
  KVATTN_EMULATED_INTRINSICS="${CMAKE_CURRENT_SOURCE_DIR}/intrinsics.h")
set_target_properties(kvattn_simde PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_library(kvattn_emulated SHARED EXCLUDE_FROM_ALL processor.cpp $<TARGET_OBJECTS:kvattn_common>
            $<TARGET_OBJECTS:kvattn_modules> $<TARGET_OBJECTS:kvattn_threads_${KVATTN_THREADS}> $<TARGET_OBJECTS:kvattn_vulkan>
            $<TARGET_OBJECTS:kvattn_plain> $<TARGET_OBJECTS:kvattn_portable> $<TARGET_OBJECTS:kvattn_avx2>
            $<TARGET_OBJECTS:kvattn_simde>)
target_link_libraries(kvattn_emulated PRIVATE kvattn_internal)
set_target_properties(kvattn_emulated PROPERTIES
  OUTPUT_NAME kvattn SOVERSION ${PROJECT_VERSION_MAJOR} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(on_simde LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR} KVATTN_EXPECTED_PROCESSOR=emulated KVATTN_CASE_STRIDE=3)
add_emulated_test(simde.conformance ${conformance} "${on_simde}")
add_emulated_test(simde.avx512 */avx512-${slow_tests} "${on_simde}")
add_own_code_test(simde avx512bw "${on_simde}")
add_own_code_test(simde avxvnni "${on_simde}")
