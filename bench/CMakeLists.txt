find_package(CLI11 REQUIRED)

add_executable(kvattn_contestant contestant.cpp ggml_graphs.cpp)
target_link_libraries(kvattn_contestant PRIVATE kvattn_harness CLI11::CLI11 ${CMAKE_DL_LIBS})
