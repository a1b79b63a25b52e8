# Compiles a target's sources in one piece for each directory. Most of a small file's time, in the
# compiler and in clang-tidy, goes into the headers that it shares with its neighbours. So names in
# unnamed namespaces must differ within a directory.
function(kvattn_join_sources target)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH directory)
    string(MAKE_C_IDENTIFIER "in_${directory}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()
