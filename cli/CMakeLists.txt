find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# Apart from the library, so that tests can link it with an emulator.
add_library(kvattn_commands OBJECT bench.cpp case_order.cpp check.cpp info.cpp main.cpp
                                   progress_line.cpp run.cpp system_${KVATTN_SYSTEM}.cpp)
target_link_libraries(kvattn_commands PUBLIC kvattn_harness PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
target_compile_definitions(kvattn_commands PRIVATE KVATTN_BIN_TO_LIB="${bin_to_lib}")
target_compile_options(kvattn_commands PRIVATE -Og)  # nothing here is hot, and the parsers build slowly
kvattn_join_sources(kvattn_commands)

add_executable(kvattn_cli)
set_target_properties(kvattn_cli PROPERTIES OUTPUT_NAME kvattn INSTALL_RPATH ${KVATTN_ORIGIN}/${bin_to_lib})
target_link_libraries(kvattn_cli PRIVATE kvattn_commands kvattn)
