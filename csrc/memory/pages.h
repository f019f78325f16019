#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <new>

namespace forerun {

// Mapped rather than allocated: it arrives zeroed and goes back to the system when freed.
inline std::shared_ptr<uint8_t> zeroed_pages(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<uint8_t*>(memory), [bytes](uint8_t* memory) { munmap(memory, bytes); }};
}

}  // namespace forerun
