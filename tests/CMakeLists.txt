find_package(GTest REQUIRED)
include(GoogleTest)

add_library(kvattn_test_support STATIC support.cpp)
target_link_libraries(kvattn_test_support PUBLIC kvattn_harness GTest::gmock GTest::gtest_main)

add_executable(kvattn_tests
  bad_input_test.cpp
  conformance_test.cpp
  layout_test.cpp
  masks_test.cpp
  merge_test.cpp
  numbers_test.cpp
  state_test.cpp
  threads_test.cpp
  vectors_test.cpp)
target_compile_definitions(kvattn_tests PRIVATE KVATTN_VECTORS="${CMAKE_CURRENT_SOURCE_DIR}/vectors")

# Apart from the rest, because it replaces malloc.
add_executable(kvattn_allocation_tests allocation_test.cpp)

foreach(program kvattn_tests kvattn_allocation_tests)
  target_link_libraries(${program} PRIVATE kvattn_test_support)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 900)
endforeach()
