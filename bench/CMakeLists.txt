find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(kvattn_contestant contestant.cpp ggml_graphs.cpp)
target_compile_options(kvattn_contestant PRIVATE -O1)  # what it times is in libraries
target_link_libraries(kvattn_contestant PRIVATE kvattn_harness kvattn CLI11::CLI11
                      nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
