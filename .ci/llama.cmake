# Included after llama.cpp's project(). Its bindings force this on, and never load what it builds.
set(LLAMA_BUILD_COMMON OFF)
