# Runs the tests on instruction sets that this processor may lack.

# Emulation is slow, so it takes a sample of the conformance cases and leaves out the longest tests.
# The sets of a family share all but loads and products, so only one of each gets the other suites.
set(slow_tests *ErrorDoesNotGrow* *ABatchOf65536* *QuietChannels* *Threads.* *ManyCores*)
set(own_code Plans.*/ISA Layout.NothingIsTouched*/ISA Masks.Hidden*/ISA Minifloats.*/ISA
    Numbers.Rounding*/ISA Numbers.ValuesOfAnySize*/ISA CpuNumbers.*/ISA
    Sealed.Kernels*/ISA SealedOnCpu.TheGreatestSums*/ISA)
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
function(add_dispatch_run name model expected)
  add_run(qemu.${name} kvattn_tests FILTER Dispatch.* TESTS 2 TARGETS "cpu ${expected}" LABELS emulated
          LAUNCHER ${qemu} -cpu ${model} ENVIRONMENT KVATTN_ISA= KVATTN_EXPECTED_ISA=${expected} ${ARGN})
endfunction()

# The first set gets every suite. The other arguments are add_run's.
function(add_family_runs prefix sets)
  list(TRANSFORM sets PREPEND "cpu " OUTPUT_VARIABLE targets)
  add_run(${prefix}.conformance kvattn_tests FILTER Dispatch.*:Conformance.* TESTS 10 TARGETS ${targets}
          LABELS emulated ${ARGN})
  list(GET sets 0 isa)
  add_run(${prefix}.${isa} kvattn_tests FILTER */${isa}-${slow_tests} TESTS 72 TARGETS "cpu ${isa}"
          LABELS emulated ${ARGN})
endfunction()

function(add_own_code_run prefix isa)
  string(REPLACE ISA ${isa} filter ${own_code})
  add_run(${prefix}.${isa} kvattn_tests FILTER ${filter}-${slow_tests} TESTS 15 TARGETS "cpu ${isa}"
          LABELS emulated ${ARGN})
endfunction()

if(CMAKE_CROSSCOMPILING)
  set(qemu ${CMAKE_CROSSCOMPILING_EMULATOR})
  add_family_runs(max "i8mm;dotprod;neon" LAUNCHER ${qemu} -cpu max ENVIRONMENT KVATTN_CASE_STRIDE=11)
  add_own_code_run(cortex-a76 dotprod LAUNCHER ${qemu} -cpu cortex-a76)
  add_own_code_run(cortex-a72 neon LAUNCHER ${qemu} -cpu cortex-a72)
  add_dispatch_run(max max i8mm)
  add_dispatch_run(cortex-a76 cortex-a76 dotprod)
  add_dispatch_run(cortex-a72 cortex-a72 neon)
  return()
elseif(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()

# A libkvattn with other kernels, in a directory of the same name, for LD_LIBRARY_PATH.
function(add_variant name sets)
  kvattn_add_set_table(kvattn_${name}_sets portable ${sets})
  set(parts common plain modules threads_${KVATTN_THREADS} vulkan ${name}_sets portable ${ARGN})
  list(TRANSFORM parts REPLACE .+ $<TARGET_OBJECTS:kvattn_\\0>)
  add_library(kvattn_${name} SHARED EXCLUDE_FROM_ALL ${parts})
  target_link_libraries(kvattn_${name} PRIVATE kvattn_internal)
  set_target_properties(kvattn_${name} PROPERTIES OUTPUT_NAME kvattn SOVERSION ${PROJECT_VERSION_MAJOR}
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${name})
endfunction()

set(qemu qemu-x86_64)
add_dispatch_run(Haswell Haswell avx2)
add_dispatch_run(Nehalem Nehalem portable)

# What `make` builds on a processor with AVX-512, taken to one without.
add_variant(moved avx512 avx512 processor)
add_dispatch_run(moved Haswell portable LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/moved
                 "KVATTN_EXPECTED_WARNING=lacks the avx2 kernels")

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

add_variant(emulated "avx2;${emulated_sets}" avx2 simde)
target_sources(kvattn_emulated PRIVATE processor.cpp)
set(on_simde DEVICE emulated ENVIRONMENT LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/emulated KVATTN_CASE_STRIDE=3)
add_family_runs(simde "avx512;avx512bw;avxvnni" ${on_simde})
add_own_code_run(simde avx512bw ${on_simde})
add_own_code_run(simde avxvnni ${on_simde})
