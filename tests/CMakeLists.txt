if(CMAKE_CROSSCOMPILING)
  set(KVATTN_GTEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source, for cross builds")
  add_subdirectory(${KVATTN_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
  set(gtest gmock gtest_main)
  foreach(library gtest gtest_main gmock)
    target_compile_options(${library} PRIVATE -w)  # its warnings are not ours to fix
  endforeach()
else()
  find_package(GTest REQUIRED)
  set(gtest GTest::gmock GTest::gtest_main)
endif()
include(GoogleTest)

add_library(kvattn_test_support STATIC support.cpp)
target_link_libraries(kvattn_test_support PUBLIC kvattn_harness ${gtest})

add_library(kvattn_test_cases OBJECT
  bad_input_test.cpp
  cache_test.cpp
  conformance_test.cpp
  device_test.cpp
  dispatch_test.cpp
  encode_test.cpp
  layout_test.cpp
  many_cores_test.cpp
  masks_test.cpp
  merge_test.cpp
  numbers_test.cpp
  ragged_test.cpp
  state_test.cpp
  threads_test.cpp
  vectors_test.cpp)
target_compile_definitions(kvattn_test_cases PRIVATE KVATTN_VECTORS="${CMAKE_CURRENT_SOURCE_DIR}/vectors")
target_link_libraries(kvattn_test_cases PRIVATE kvattn_test_support)
add_executable(kvattn_tests $<TARGET_OBJECTS:kvattn_test_cases>)

# Apart from the rest, because it replaces malloc.
add_library(kvattn_allocation_cases OBJECT allocation_test.cpp allocations_${KVATTN_SYSTEM}.cpp)
target_link_libraries(kvattn_allocation_cases PRIVATE kvattn_test_support)
add_executable(kvattn_allocation_tests $<TARGET_OBJECTS:kvattn_allocation_cases>)

foreach(program kvattn_tests kvattn_allocation_tests)
  target_link_libraries(${program} PRIVATE kvattn_test_support kvattn)
  if(NOT CMAKE_CROSSCOMPILING)
    gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 900)
  endif()
endforeach()

# The same objects, with the thread pool in place of OpenMP.
if(NOT APPLE AND NOT CMAKE_CROSSCOMPILING)
  set(objects ${KVATTN_OBJECTS_BUT_MODULES} $<TARGET_OBJECTS:kvattn_modules>)
  list(REMOVE_ITEM objects $<TARGET_OBJECTS:kvattn_threads>)
  add_executable(kvattn_pool_tests pool_test.cpp ${PROJECT_SOURCE_DIR}/src/backends/cpu/threads_pool.cpp
                                   ${objects})
  target_link_libraries(kvattn_pool_tests PRIVATE kvattn_test_cases kvattn_allocation_cases
                        kvattn_test_support kvattn_internal ${CMAKE_DL_LIBS})
  add_test(NAME pool COMMAND kvattn_pool_tests --gtest_brief=1
           --gtest_filter=Pool.*:Threads.*/portable:Allocation.*/portable:ManyCores.TheyGive*/portable)
  set_tests_properties(pool PROPERTIES TIMEOUT 900)
endif()

if(KVATTN_TEST_EMULATED)
  add_subdirectory(emulation)
  if(NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(emulator)
  endif()
endif()

if(TARGET kvattn_vulkan_headers)
  add_subdirectory(vulkan)
endif()
