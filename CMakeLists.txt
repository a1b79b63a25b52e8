cmake_minimum_required(VERSION 3.25)
project(kvattn VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Flash attention that reads any KV cache format in place")

option(KVATTN_BUILD_PLUGIN "Build the ggml plug-in" ${PROJECT_IS_TOP_LEVEL})
option(KVATTN_BUILD_CLI "Build the kvattn command" ${PROJECT_IS_TOP_LEVEL})
option(KVATTN_BUILD_TESTS "Build the tests and examples" OFF)
option(KVATTN_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# The C API's structs are meant to be initialised in part.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    $<$<BOOL:${KVATTN_WERROR}>:-Werror>)

add_subdirectory(src)
if(KVATTN_BUILD_PLUGIN)
  add_subdirectory(integrations/ggml)
endif()
if(KVATTN_BUILD_CLI OR KVATTN_BUILD_TESTS)
  add_subdirectory(harness)
endif()
if(KVATTN_BUILD_CLI)
  add_subdirectory(cli)
endif()
if(KVATTN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
