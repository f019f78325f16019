// Python's view of what the core asks of the operating system.
#include "system/system.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>

#include <climits>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "bindings/arrays.h"

namespace nb = nanobind;

namespace forerun {
namespace {

struct GuardedMapping {
  explicit GuardedMapping(Array<const uint8_t, 1> bytes) : mapping(bytes), guard(bytes.data(), bytes.size()) {}

  Array<const uint8_t, 1> mapping;
  MappingGuard guard;
};

// glibc hands large blocks back to the system at once. Training frees and takes the same ones at every step,
// and would spend a fifth of its time on page faults.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
#endif
}

// Left to itself, glibc raises its threshold to the largest block ever freed. A server's draft tables and request
// bodies then fragment its heaps, which grow by hundreds of megabytes.
void return_large_blocks() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 2 << 20);
  mallopt(M_TRIM_THRESHOLD, 8 << 20);
#endif
}

}  // namespace

void bind_system(nb::module_& module) {
  module.def("keep_freed_memory", keep_freed_memory);
  module.def("return_large_blocks", return_large_blocks);
  module.def("catch_bus_errors", catch_bus_errors);
  module.def("core_counts", [] {
    CoreCounts counts = core_counts();
    return std::pair(counts.all, counts.performance);
  });
  nb::class_<GuardedMapping>(module, "MappingGuard")
      .def(nb::init<Array<const uint8_t, 1>>(), nb::arg("mapping").noconvert())
      .def_prop_ro("lost", [](const GuardedMapping& mapping) { return mapping.guard.lost(); });
}

}  // namespace forerun
