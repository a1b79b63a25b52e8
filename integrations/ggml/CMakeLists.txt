# Apart from the library, so that tests can link it with an emulator.
add_library(kvattn_plugin OBJECT attention.cpp casts.cpp claims.cpp copied_keys.cpp copies.cpp
  device.cpp exact_tokens.cpp host.cpp host_cache.cpp import_route.cpp interceptor.cpp
  metal_interceptor.cpp ollama.cpp report.cpp retention.cpp settings.cpp slots.cpp types.cpp
  verdicts.cpp wrap.cpp)
set(exports ggml_backend_init ggml_backend_dev_init kvattn_wrap_cpu_device)
if(NOT APPLE)
  target_sources(kvattn_plugin PRIVATE built_in.cpp cuda_device.cpp cuda_faults.cpp cuda_hooks.cpp
                                       cuda_library.cpp cuda_streams.cpp cuda_workspaces.cpp)
  list(APPEND exports kvattn_built_in_* kvattn_cuda_*)
endif()
target_include_directories(kvattn_plugin PRIVATE ${PROJECT_SOURCE_DIR})
kvattn_join_sources(kvattn_plugin)
target_link_libraries(kvattn_plugin PUBLIC kvattn_headers ${CMAKE_DL_LIBS})
kvattn_export_only(kvattn_plugin INTERFACE ${exports})
# The host's buffers may call into the plug-in after the host has unloaded it.
kvattn_never_unload(kvattn_plugin INTERFACE)

# Without OpenMP, whose runtime may pin any program that it is loaded into to one processor.
find_package(Threads REQUIRED)
add_library(ggml-kvattn MODULE ${KVATTN_OBJECTS_WITH_POOL})
target_link_libraries(ggml-kvattn PRIVATE kvattn_plugin kvattn_frameworks Threads::Threads)

if(APPLE)
  add_library(kvattn-interpose SHARED interpose.c)
  target_link_options(kvattn-interpose PRIVATE LINKER:-undefined,dynamic_lookup)
  if(NOT KVATTN_MACOS_SDK)  # zig builds for one at a time
    set_target_properties(kvattn-interpose PROPERTIES OSX_ARCHITECTURES "arm64;arm64e;x86_64")
  endif()
else()
  add_library(kvattn-interpose MODULE interpose_cuda.c)
  target_link_libraries(kvattn-interpose PRIVATE kvattn_headers)
  foreach(file entry.h fattn.cu ggml.cmake)
    configure_file(built_in/${file} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/kvattn/${file} COPYONLY)
  endforeach()
  # Preloading must not bring in a C++ runtime that is older than the one the host needs.
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ KVATTN_HAS_STATIC_RUNTIME)
  if(KVATTN_HAS_STATIC_RUNTIME)
    target_link_options(ggml-kvattn PRIVATE -static-libstdc++)
  else()
    message(NOTICE "There is no libstdc++.a (Fedora: libstdc++-static), so the plug-in will load this "
                   "system's C++ runtime, which may be too old for a llama.cpp that was built elsewhere")
  endif()
endif()
add_dependencies(ggml-kvattn kvattn-interpose)
