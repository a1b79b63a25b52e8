# zig as a cross compiler for Apple silicon. It has none of Apple's frameworks, and nothing that it
# builds can run here.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_SYSTEM_VERSION 22.4)  # macOS 13.3

list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES KVATTN_MACOS_SDK)
set(CMAKE_PREFIX_PATH ${KVATTN_MACOS_SDK})
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES ${KVATTN_MACOS_SDK}/include)

set(zig ${KVATTN_MACOS_SDK}/bin/zig)
set(CMAKE_C_COMPILER ${zig} cc -target aarch64-macos.13.3)
set(CMAKE_CXX_COMPILER ${zig} c++ -target aarch64-macos.13.3)
foreach(language C CXX)
  set(CMAKE_${language}_FLAGS_INIT "-g0 -fno-sanitize=undefined")  # zig's defaults, and slow
  set(CMAKE_${language}_ARCHIVE_CREATE "\"${zig}\" ar --format=darwin qcs <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_FINISH "")
endforeach()
set(CMAKE_MODULE_LINKER_FLAGS_INIT -dynamiclib)  # zig ignores -bundle
set(CMAKE_INSTALL_NAME_TOOL false)  # CMake insists on one, but needs it only to install
