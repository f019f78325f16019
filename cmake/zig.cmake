# A toolchain: clang, as the ziglang package ships it, with libc++ and each system's headers (mingw-w64's for Windows).
# It is what builds Forerun on Windows. With FORERUN_TARGET it builds for another system, such as x86_64-windows-gnu,
# aarch64-macos.14.0 or x86_64-linux-gnu.2.28.
set(FORERUN_TARGET x86_64-windows-gnu CACHE STRING "The system to build for, as zig names it")
find_program(FORERUN_ZIG zig PATH_SUFFIXES ziglang REQUIRED)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FORERUN_TARGET FORERUN_ZIG)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)

if(NOT CMAKE_HOST_WIN32)
  string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${FORERUN_TARGET})
  if(FORERUN_TARGET MATCHES windows)
    set(CMAKE_SYSTEM_NAME Windows)
  elseif(FORERUN_TARGET MATCHES macos)
    set(CMAKE_SYSTEM_NAME Darwin)
  else()
    set(CMAKE_SYSTEM_NAME Linux)
  endif()
endif()

# Without a target, zig would use every instruction of the CPU that it runs on.
set(CMAKE_CXX_COMPILER ${FORERUN_ZIG} c++ -target ${FORERUN_TARGET})
set(CMAKE_CXX_FLAGS_INIT -g0)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "\"${FORERUN_ZIG}\" ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_LINKER_DEPFILE_SUPPORTED OFF)
set(CMAKE_RC_COMPILER ${FORERUN_ZIG}) # CMake insists on one, though nothing here needs it
set(FORERUN_ARMV82 -mcpu=generic+v8_2a)
