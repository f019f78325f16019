"""The back end on llama.cpp's library, through the low-level bindings of llama-cpp-python."""
