find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(kvattn_cli bench.cpp check.cpp info.cpp main.cpp progress_line.cpp run.cpp)
set_target_properties(kvattn_cli PROPERTIES OUTPUT_NAME kvattn)
target_link_libraries(kvattn_cli PRIVATE kvattn_harness CLI11::CLI11 nlohmann_json::nlohmann_json)
