cmake_minimum_required(VERSION 3.18)
project(forerun LANGUAGES CXX)

option(FORERUN_EMULATE_AVX512 "Build the AVX-512 kernels on emulated intrinsics, for tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# A multiply and an add that the compiler fuses in one place and not in another would change tokens.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra)
include_directories(csrc)
find_package(Threads REQUIRED)

add_library(core STATIC csrc/dense.cpp csrc/dispatch.cpp csrc/heads.cpp csrc/kv_cache.cpp csrc/projector.cpp
                        csrc/repack.cpp csrc/stack.cpp csrc/thread_pool.cpp csrc/transformer.cpp)
target_link_libraries(core PUBLIC Threads::Threads)

function(add_kernels isa)
  add_library(${isa} OBJECT csrc/kernels/table.cpp)
  target_compile_options(${isa} PRIVATE -DFORERUN_ISA=${isa} ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${isa}>)
endfunction()

add_kernels(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -DFORERUN_X86 -mavx2 -mfma -mf16c)
  if(FORERUN_EMULATE_AVX512)
    target_compile_definitions(core PRIVATE FORERUN_EMULATED)
    # Inlined into the unrolled kernels, the emulation would take minutes to compile.
    set(avx512 -DFORERUN_EMULATED -DSIMDE_NO_INLINE -Og -Wno-psabi -include
               ${CMAKE_SOURCE_DIR}/csrc/tests/emulated_avx512.h)
  else()
    set(avx512 -mavx512f -mavx512bw -mavx512vl)
    set(vnni -mavx512vnni)
  endif()
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx2} -DFORERUN_AVX512 ${avx512})
  add_kernels(avx512vnni ${avx2} -DFORERUN_AVX512 -DFORERUN_VNNI ${avx512} ${vnni})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -DFORERUN_NEON -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB python_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp csrc/draft/*.cpp)
  nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${python_sources})
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION forerun)
else()
  add_executable(kernel_check csrc/tests/kernel_check.cpp)
  target_link_libraries(kernel_check PRIVATE core)
endif()
