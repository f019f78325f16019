#define NOMINMAX
#include <windows.h>

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "system/system.h"

namespace forerun {

std::shared_ptr<uint8_t> zeroed_pages(size_t bytes) {
  void* memory = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!memory) throw std::bad_alloc();
  return {static_cast<uint8_t*>(memory), [](uint8_t* memory) { VirtualFree(memory, 0, MEM_RELEASE); }};
}

unsigned fork_depth() { return 0; }

// On a laptop, Windows moves the threads of a window that is out of sight, such as a server's, to slow cores.
void run_at_full_speed() {
  static thread_local bool asked = false;
  if (std::exchange(asked, true)) return;
  THREAD_POWER_THROTTLING_STATE never{THREAD_POWER_THROTTLING_CURRENT_VERSION, THREAD_POWER_THROTTLING_EXECUTION_SPEED,
                                      0};
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &never, sizeof never);
}

CoreCounts core_counts() {
  DWORD size = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &size);
  std::vector<char> records(size);
  auto at = [&](DWORD offset) { return reinterpret_cast<SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX*>(&records[offset]); };
  if (!size || !GetLogicalProcessorInformationEx(RelationProcessorCore, at(0), &size)) return {};
  // The masks describe one group of at most 64 processors. Before Windows 11 a process stays within its group.
  DWORD_PTR allowed = 0, existing = 0;
  GROUP_AFFINITY own{};
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &existing);
  GetThreadGroupAffinity(GetCurrentThread(), &own);
  std::vector<int> classes;  // higher is faster
  for (DWORD offset = 0; offset < size; offset += at(offset)->Size) {
    const PROCESSOR_RELATIONSHIP& core = at(offset)->Processor;
    if (!allowed || (core.GroupMask[0].Group == own.Group && core.GroupMask[0].Mask & allowed))
      classes.push_back(core.EfficiencyClass);
  }
  if (classes.empty()) return {};
  return {static_cast<int>(classes.size()), static_cast<int>(std::ranges::count(classes, std::ranges::max(classes)))};
}

// Windows refuses to truncate a file that is mapped, so there is nothing to guard against.
MappingGuard::MappingGuard(const uint8_t*, size_t) {}
MappingGuard::~MappingGuard() = default;
bool MappingGuard::lost() const { return region_ != nullptr; }
void catch_bus_errors() {}

}  // namespace forerun
