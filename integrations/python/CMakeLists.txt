# The native module, and the layout of the wheel:
#
#   kvattn/_native.*.so
#   kvattn/lib/     the library, the plug-in, the OpenMP runtime and any GPU modules
#   kvattn/bin/     the command, which finds the plug-in in ../lib
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(kvattn_python NB_SUPPRESS_WARNINGS NB_DOMAIN kvattn NOMINSIZE
  native/arguments.cpp
  native/array.cpp
  native/cache.cpp
  native/call.cpp
  native/module.cpp
  native/operations.cpp
  native/query.cpp
  native/shutdown.cpp
  native/signals.cpp)
target_compile_options(nanobind-static PRIVATE -w)  # its warnings are not ours to fix
target_link_libraries(kvattn_python PRIVATE kvattn)
kvattn_join_sources(kvattn_python)
set_target_properties(kvattn_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH ${KVATTN_ORIGIN}/lib)

if(NOT SKBUILD)
  return()
endif()

# A wheel cannot hold links, so the library's file has the name that programs ask for.
set_target_properties(kvattn PROPERTIES VERSION ${PROJECT_VERSION_MAJOR})
install(TARGETS kvattn_python LIBRARY DESTINATION kvattn COMPONENT runtime)

# A process must have one OpenMP runtime, or two pools of threads spin against each other and
# torch.set_num_threads misses kvattn's. The loader shares a library by its name, which auditwheel
# would change, so the copy is made here. PyTorch's own comes first, in case it is imported later.
if(KVATTN_BUNDLE_OPENMP AND gomp IN_LIST KVATTN_RUNTIMES)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.so.1
                  OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(IS_ABSOLUTE "${runtime}")
    file(REAL_PATH ${runtime} runtime)
    install(PROGRAMS ${runtime} TYPE LIB RENAME libgomp.so.1 COMPONENT runtime)
    set_target_properties(kvattn PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib;$ORIGIN")
  else()
    message(WARNING "The compiler does not say where libgomp.so.1 is, so the wheel has no copy")
  endif()
endif()
