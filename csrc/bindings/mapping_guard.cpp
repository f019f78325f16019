// Lets a read-only mapping of a file survive the file's truncation.
//
// Touching a page past a file's end raises SIGBUS. The handler here puts zeros in place of the whole mapping and
// marks it, so that the pass runs to its end and its caller can discard the result.
#include <nanobind/nanobind.h>
#include <signal.h>
#include <sys/mman.h>

#include <atomic>

#include "bindings/arrays.h"

namespace nb = nanobind;

namespace forerun {
namespace {

// Regions are reused and never freed, so that the handler can walk their list without a lock.
struct Region {
  Region* const next;
  std::atomic<uint8_t*> start = nullptr;
  std::atomic<size_t> size = 0;  // 0 while it is free
  std::atomic<bool> lost = false;
};

std::atomic<Region*> regions;  // the GIL guards all changes
struct sigaction previous;

void on_bus_error(int, siginfo_t* info, void*) {
  bool sent = info->si_code <= 0 || info->si_code == SI_USER;  // by kill or raise, with no address
  for (Region* region = regions; region && !sent; region = region->next) {
    size_t size = region->size;
    uint8_t* start = region->start;
    if (uintptr_t(info->si_addr) - uintptr_t(start) >= size) continue;
    region->lost = true;
    if (mmap(start, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) return;
  }
  // Not ours: the previous handler gets it, when the instruction runs again. Only once, as it may hand it back.
  sigaction(SIGBUS, &previous, nullptr);
  previous = {};
  if (sent) raise(SIGBUS);
}

// Cheap, and repeated before each pass, since Python's faulthandler and others replace the handler at any time.
void catch_bus_errors() {
  struct sigaction action;
  sigaction(SIGBUS, nullptr, &action);
  if (action.sa_sigaction == on_bus_error) return;
  action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &previous);
}

class MappingGuard {
 public:
  explicit MappingGuard(Array<const uint8_t, 1> mapping) : mapping_(mapping) {
    while (region_ && region_->size) region_ = region_->next;
    if (!region_) regions = region_ = new Region{regions};
    region_->start = const_cast<uint8_t*>(mapping.data());
    region_->lost = false;
    region_->size = mapping.size();
    catch_bus_errors();
  }
  MappingGuard(const MappingGuard&) = delete;
  ~MappingGuard() { region_->size = 0; }

  bool lost() const { return region_->lost; }

 private:
  Array<const uint8_t, 1> mapping_;
  Region* region_ = regions;
};

}  // namespace

void bind_mapping_guard(nb::module_& module) {
  module.def("catch_bus_errors", catch_bus_errors);
  nb::class_<MappingGuard>(module, "MappingGuard")
      .def(nb::init<Array<const uint8_t, 1>>(), nb::arg("mapping").noconvert())
      .def_prop_ro("lost", &MappingGuard::lost);
}

}  // namespace forerun
