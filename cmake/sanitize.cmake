# What differs in a build under AddressSanitizer and UndefinedBehaviorSanitizer. Included only there.

# One set for each width of vector that this processor runs. Each takes minutes to build.
if(KVATTN_INSTRUCTION_SETS STREQUAL all AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(KVATTN_INSTRUCTION_SETS avx2 native)
elseif(KVATTN_INSTRUCTION_SETS STREQUAL all)
  set(KVATTN_INSTRUCTION_SETS neon)
endif()

# Checks on pointers keep every vector out of registers, and the kernels then take five times as long
# to build. AddressSanitizer still sees each access.
set(KVATTN_KERNEL_OPTIONS -fno-sanitize=null,alignment,pointer-overflow,object-size)

# The checks make small functions too large to inline, which halves the reference's speed.
set(KVATTN_PLAIN_OPTIONS -O2 "SHELL:-mllvm -inline-threshold=3000")
