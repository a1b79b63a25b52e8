# Adds a run of a test program to CTest, with what it must show that it tested; see runner.h.
#
#   FILTER        GoogleTest's
#   TESTS         the least number that must pass
#   TARGETS       such as "cpu avx2": both the decode and the prefill kernel of each must be judged
#   ENGINES       in place of those two
#   DEVICE        the name of the device that they must have run on
#   LAUNCHER      a command to put in front
function(add_run name program)
  cmake_parse_arguments(PARSE_ARGV 2 run "" "FILTER;TESTS;DEVICE;IF_SET"
                        "TARGETS;ENGINES;LAUNCHER;ENVIRONMENT;LABELS")
  if(NOT run_TESTS OR run_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "The run ${name} needs TESTS, and only the arguments that add_run lists")
  endif()
  set(flags --gtest_brief=1 --gtest_filter=${run_FILTER} --tests=${run_TESTS})
  if(NOT run_ENGINES)
    set(run_ENGINES decode prefill)
  endif()
  foreach(target IN LISTS run_TARGETS)
    foreach(engine IN LISTS run_ENGINES)
      list(APPEND flags "--kernel=${target} ${engine}* on ${run_DEVICE}*")
    endforeach()
  endforeach()
  if(run_IF_SET)
    list(APPEND flags --if-set=${run_IF_SET})
  endif()
  add_test(NAME ${name} COMMAND ${run_LAUNCHER} $<TARGET_FILE:${program}> ${flags})

  set(seconds 1800)
  if(DEFINED ENV{KVATTN_EVERY_CASE})
    set(seconds 14400)
  endif()
  # A thread that spins while the other makes the next case would take a core from another run.
  list(APPEND run_ENVIRONMENT OMP_WAIT_POLICY=passive)
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${run_ENVIRONMENT}" LABELS "${run_LABELS}" TIMEOUT ${seconds} SKIP_RETURN_CODE 77)
endfunction()
