find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# Apart from the library, so that tests can link it with an emulator.
add_library(kvattn_commands OBJECT bench.cpp check.cpp info.cpp main.cpp progress_line.cpp run.cpp
                                   system_${KVATTN_SYSTEM}.cpp)
target_link_libraries(kvattn_commands PUBLIC kvattn_harness PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(kvattn_cli)
set_target_properties(kvattn_cli PROPERTIES OUTPUT_NAME kvattn)
target_link_libraries(kvattn_cli PRIVATE kvattn_commands kvattn)
