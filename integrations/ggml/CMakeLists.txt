# Apart from the library, so that tests can link it with an emulator.
add_library(kvattn_plugin OBJECT attention.cpp device.cpp gpu_takeover.cpp host.cpp report.cpp
  takeover.cpp types.cpp vulkan_route.cpp wrap.cpp)
target_link_libraries(kvattn_plugin PUBLIC kvattn_headers ${CMAKE_DL_LIBS})
target_link_options(kvattn_plugin INTERFACE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# The host's buffers may call into the plug-in after the host has unloaded it.
target_link_options(kvattn_plugin INTERFACE LINKER:-z,nodelete)

add_library(ggml-kvattn MODULE)
target_link_libraries(ggml-kvattn PRIVATE kvattn_plugin kvattn_static)
# Preloading must not bring in a C++ runtime that is older than the one the host needs.
target_link_options(ggml-kvattn PRIVATE -static-libstdc++)
