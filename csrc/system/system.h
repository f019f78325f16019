// What the core asks of the operating system. posix.cpp and windows.cpp each give all of it.
#pragma once

#include <cstdint>
#include <memory>

namespace forerun {

// Mapped rather than allocated: it arrives zeroed and goes back to the system when freed.
std::shared_ptr<uint8_t> zeroed_pages(size_t bytes);

// How many forks lie between this process and the first one that asked.
unsigned fork_depth();

// Asks that the calling thread not be slowed to save power.
void run_at_full_speed();

struct CoreCounts {
  int all = 0, performance = 0;
};

// The physical cores that this process may use, on macOS and Windows. Zeros elsewhere: Linux tells in files.
CoreCounts core_counts();

// Lets a read-only mapping of a file survive the file's truncation: it then holds zeros, so that a pass runs to its
// end and its caller can discard the result. One thread at a time may make or destroy one.
class MappingGuard {
 public:
  MappingGuard(const uint8_t* start, size_t size);
  MappingGuard(const MappingGuard&) = delete;
  ~MappingGuard();

  bool lost() const;

  struct Region;

 private:
  Region* region_ = nullptr;
};

// Cheap, and repeated before each pass, since Python's faulthandler and others replace the handler at any time.
void catch_bus_errors();

}  // namespace forerun
