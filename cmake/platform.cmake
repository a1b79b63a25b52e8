# What differs between Linux and macOS in the build.

# The suffix of the sources that each has its own version of, and how a library path names the
# directory of the file that holds it.
if(APPLE)
  set(KVATTN_SYSTEM macos)
  set(KVATTN_ORIGIN @loader_path)
else()
  set(KVATTN_SYSTEM linux)
  set(KVATTN_ORIGIN $ORIGIN)
endif()

# Exports only the C symbols that match the patterns.
function(kvattn_export_only target scope)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${target}.exports)
  if(APPLE)
    list(JOIN ARGN "\n_" names)
    file(CONFIGURE OUTPUT ${path} CONTENT "_${names}\n")
    if(NOT KVATTN_MACOS_SDK)  # zig's linker lacks the option
      target_link_options(${target} ${scope} LINKER:-exported_symbols_list,${path})
    endif()
  else()
    file(CONFIGURE OUTPUT ${path} CONTENT "{ global: ${ARGN}; local: *; };\n")
    target_link_options(${target} ${scope} LINKER:--version-script=${path})
  endif()
endfunction()

# dyld has no such flag, and never unloads code that has a thread-local variable, as
# kva_last_error does.
function(kvattn_never_unload target scope)
  if(NOT APPLE)
    target_link_options(${target} ${scope} LINKER:-z,nodelete)
  endif()
endfunction()
