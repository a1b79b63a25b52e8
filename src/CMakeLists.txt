if(KVATTN_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
endif()
add_library(kvattn_threading INTERFACE)
if(KVATTN_OPENMP AND OpenMP_CXX_FOUND)
  set(threads openmp)
  target_link_libraries(kvattn_threading INTERFACE OpenMP::OpenMP_CXX)
  set(runtimes ${OpenMP_CXX_LIB_NAMES})
else()
  set(threads pool)
  find_package(Threads REQUIRED)
  target_link_libraries(kvattn_threading INTERFACE Threads::Threads)
  set(runtimes ${CMAKE_THREAD_LIBS_INIT})
endif()
set(KVATTN_THREADS ${threads} PARENT_SCOPE)

add_library(kvattn_headers INTERFACE)
target_include_directories(kvattn_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)

# Encoders must round once per written operation, and kernels fuse only where they say so.
add_library(kvattn_internal INTERFACE)
target_include_directories(kvattn_internal INTERFACE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR})
target_compile_options(kvattn_internal INTERFACE -ffp-contract=off -fno-math-errno)
target_compile_definitions(kvattn_internal INTERFACE KVATTN_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvattn_internal INTERFACE kvattn_headers kvattn_threading)

include(backends/cpu/instruction_sets.cmake)
set(KVATTN_BUILT_SETS ${KVATTN_BUILT_SETS} PARENT_SCOPE)

add_library(kvattn_common OBJECT
  api/cache.cpp
  api/context.cpp
  api/device.cpp
  api/formats.cpp
  api/launch.cpp
  api/operations.cpp
  api/status.cpp
  backends/cpu/attention.cpp
  backends/cpu/backend.cpp
  backends/cpu/encoder.cpp
  backends/cpu/engine.cpp
  backends/cpu/interleaving.cpp
  backends/cpu/listed_tile.cpp
  backends/cpu/masking.cpp
  backends/cpu/merger.cpp
  backends/cpu/plan.cpp
  backends/cpu/prefetcher.cpp
  backends/cpu/quota.cpp
  backends/cpu/sealer.cpp
  backends/cpu/team.cpp
  backends/cpu/tile.cpp
  backends/gpu/attention.cpp
  backends/gpu/gpu.cpp
  backends/gpu/known_answer.cpp
  backends/gpu/operands.cpp
  backends/gpu/rows.cpp
  backends/metal/backend.cpp
  backends/metal/gpu.cpp
  backends/metal/kernels.cpp
  backends/metal/stream.cpp
  backends/simt/backend.cpp
  backends/simt/choice.cpp
  backends/simt/device.cpp
  cache/append.cpp
  cache/attend.cpp
  cache/cache.cpp
  cache/history.cpp
  cache/host_page.cpp
  cache/journal.cpp
  cache/layer.cpp
  cache/load.cpp
  cache/observe.cpp
  cache/pool.cpp
  cache/read.cpp
  cache/records.cpp
  cache/row_lists.cpp
  cache/save.cpp
  cache/scratch.cpp
  cache/screening.cpp
  cache/seal.cpp
  cache/segments.cpp
  core/convert.cpp
  core/device.cpp
  core/job.cpp
  core/merge.cpp
  core/partial.cpp
  core/problem.cpp
  core/transform.cpp
  core/view.cpp)
target_link_libraries(kvattn_common PRIVATE kvattn_internal)
kvattn_join_sources(kvattn_common)

# Plain arithmetic, which is the oracle in every test.
add_library(kvattn_plain OBJECT formats/decode.cpp formats/encode.cpp reference/reference.cpp)
target_link_libraries(kvattn_plain PRIVATE kvattn_internal)
target_compile_options(kvattn_plain PRIVATE ${KVATTN_PLAIN_OPTIONS})

# Apart, so that tests can replace them.
add_library(kvattn_processor OBJECT backends/cpu/processor.cpp)
add_library(kvattn_modules OBJECT backends/simt/modules.cpp)
foreach(kind pool ${threads})
  if(NOT TARGET kvattn_threads_${kind})
    add_library(kvattn_threads_${kind} OBJECT backends/cpu/threads_${kind}.cpp)
    target_link_libraries(kvattn_threads_${kind} PRIVATE kvattn_internal)
  endif()
endforeach()
target_link_libraries(kvattn_processor PRIVATE kvattn_internal)
target_link_libraries(kvattn_modules PRIVATE kvattn_internal)
set(objects $<TARGET_OBJECTS:kvattn_common> $<TARGET_OBJECTS:kvattn_plain> $<TARGET_OBJECTS:kvattn_processor>
            $<TARGET_OBJECTS:kvattn_threads_${threads}>)

list(APPEND objects $<TARGET_OBJECTS:kvattn_sets>)
foreach(isa ${KVATTN_BUILT_SETS})
  list(APPEND objects $<TARGET_OBJECTS:kvattn_${isa}>)
endforeach()

add_subdirectory(backends/vulkan)
list(APPEND objects $<TARGET_OBJECTS:kvattn_vulkan>)

add_subdirectory(backends/metal)

set(KVATTN_OBJECTS_BUT_MODULES ${objects} PARENT_SCOPE)
list(APPEND objects $<TARGET_OBJECTS:kvattn_modules>)
list(TRANSFORM objects REPLACE kvattn_threads_openmp kvattn_threads_pool OUTPUT_VARIABLE with_pool)
set(KVATTN_OBJECTS_WITH_POOL ${with_pool} PARENT_SCOPE)

add_library(kvattn SHARED ${objects})
set_target_properties(kvattn PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
kvattn_export_only(kvattn PRIVATE kva_*)
if(threads STREQUAL pool)
  kvattn_never_unload(kvattn PRIVATE)  # the pool's threads outlive every context
endif()

add_library(kvattn_static STATIC ${objects})
set_target_properties(kvattn_static PROPERTIES OUTPUT_NAME kvattn)

# What a C program must link beside the static library.
list(APPEND runtimes ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES} ${CMAKE_DL_LIBS})
list(FILTER runtimes EXCLUDE REGEX "^(c|gcc|gcc_s)$|/")
get_target_property(frameworks kvattn_frameworks INTERFACE_LINK_LIBRARIES)
if(frameworks)
  list(APPEND runtimes ${frameworks})
endif()
set(KVATTN_RUNTIMES ${runtimes} PARENT_SCOPE)
target_link_libraries(kvattn_static INTERFACE "$<INSTALL_INTERFACE:${runtimes}>")

foreach(library kvattn kvattn_static)
  target_link_libraries(${library} PUBLIC $<BUILD_INTERFACE:kvattn_headers>
    PRIVATE $<BUILD_INTERFACE:kvattn_threading> $<BUILD_INTERFACE:kvattn_frameworks> ${CMAKE_DL_LIBS})
  add_library(kvattn::${library} ALIAS ${library})
endforeach()
