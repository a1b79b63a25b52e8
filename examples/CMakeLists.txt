add_executable(example_attend attend.c)
target_link_libraries(example_attend PRIVATE kvattn m)
target_compile_options(example_attend PRIVATE -pedantic)
add_test(NAME example_attend COMMAND example_attend)
