#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include <atomic>
#include <new>
#include <string>

#include "system/system.h"

namespace forerun {

std::shared_ptr<uint8_t> zeroed_pages(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<uint8_t*>(memory), [bytes](uint8_t* memory) { munmap(memory, bytes); }};
}

unsigned fork_depth() {
  static unsigned depth = 0;  // written only while a child has a single thread
  [[maybe_unused]] static int registered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

void run_at_full_speed() {}  // these systems slow a thread only if its user asks

CoreCounts core_counts() {
#ifdef __APPLE__
  auto count = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
  };
  CoreCounts counts{count("hw.physicalcpu")};
  // Level 0 is the fastest. Some chips have two levels and no efficiency cores, so the level's name decides.
  int last = count("hw.nperflevels") - 1;
  std::string level = "hw.perflevel" + std::to_string(last);
  char name[32] = "";
  size_t size = sizeof name - 1;
  sysctlbyname((level + ".name").c_str(), name, &size, nullptr, 0);
  bool efficient = last > 0 && std::string(name) != "Performance";
  counts.performance = counts.all - (efficient ? count((level + ".physicalcpu").c_str()) : 0);
  return counts;
#else
  return {};
#endif
}

// Regions are reused and never freed, so that the signal's handler can walk their list without a lock.
struct MappingGuard::Region {
  Region* const next;
  std::atomic<uint8_t*> start = nullptr;
  std::atomic<size_t> size = 0;  // 0 while it is free
  std::atomic<bool> lost = false;
};

namespace {

std::atomic<MappingGuard::Region*> regions;
struct sigaction previous;

// Touching a page past a file's end raises SIGBUS.
void on_bus_error(int, siginfo_t* info, void*) {
  bool sent = info->si_code <= 0 || info->si_code == SI_USER;  // by kill or raise, with no address
  for (MappingGuard::Region* region = regions; region && !sent; region = region->next) {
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

}  // namespace

void catch_bus_errors() {
  struct sigaction action;
  sigaction(SIGBUS, nullptr, &action);
  if (action.sa_sigaction == on_bus_error) return;
  action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &previous);
}

MappingGuard::MappingGuard(const uint8_t* start, size_t size) : region_(regions) {
  while (region_ && region_->size) region_ = region_->next;
  if (!region_) regions = region_ = new Region{regions};
  region_->start = const_cast<uint8_t*>(start);
  region_->lost = false;
  region_->size = size;
  catch_bus_errors();
}

MappingGuard::~MappingGuard() { region_->size = 0; }

bool MappingGuard::lost() const { return region_->lost; }

}  // namespace forerun
