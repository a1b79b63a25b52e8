add_library(ggml-kvattn MODULE attention.cpp device.cpp host.cpp report.cpp takeover.cpp types.cpp
  wrap.cpp)
target_link_libraries(ggml-kvattn PRIVATE kvattn_static ${CMAKE_DL_LIBS})
target_link_options(ggml-kvattn PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  # Preloading must not bring in a C++ runtime that is older than the one the host needs.
  -static-libstdc++)
