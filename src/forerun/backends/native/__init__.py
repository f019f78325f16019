"""The C++ back end, for CPUs."""
