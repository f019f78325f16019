#include "runtime/thread_pool.h"

#include <chrono>
#include <cstdint>
#include <stdexcept>

#include "system/system.h"

namespace forerun {
namespace {

// Outlasts the Python between two passes, so that workers sleep only when decoding stops.
constexpr auto kSpinTime = std::chrono::milliseconds(3);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns whether `ready` came true within kSpinTime.
template <class Ready>
bool spin_until(Ready ready) {
  for (auto start = std::chrono::steady_clock::now(); std::chrono::steady_clock::now() - start < kSpinTime;) {
    for (int spin = 0; spin < 512; ++spin, relax())
      if (ready()) return true;
    std::this_thread::yield();
  }
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads, bool spin) : spin_(spin) {
  if (threads < 1) throw std::invalid_argument("a thread pool needs at least one thread");
  shares_ = std::vector<Share>(threads);
  start();
}

ThreadPool::~ThreadPool() {
  if (started_at_depth_ == fork_depth())
    stop();
  else
    static_cast<void>(workers_.release());
}

void ThreadPool::start() {
  // After a fork these are the parent's threads, which can be neither joined nor destroyed, and one of them may
  // have been within a loop.
  static_cast<void>(workers_.release());
  workers_ = std::make_unique<std::vector<std::thread>>();
  stopping_ = false, epoch_ = 0;
  for (Share& share : shares_) share.joined = false;
  try {
    for (int thread = 1; thread < size(); ++thread) workers_->emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
  started_at_depth_ = fork_depth();
}

void ThreadPool::stop() {
  stopping_ = true;
  epoch_ += 2;
  epoch_.notify_all();
  for (std::thread& worker : *workers_) worker.join();
}

void ThreadPool::dispatch(int count, const void* context, Call call) {
  run_at_full_speed();
  if (count <= 1 || size() == 1) {
    for (int task = 0; task < count; ++task) call(context, task, 0);
    return;
  }
  if (started_at_depth_ != fork_depth()) start();
  context_ = context;
  call_ = call;
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(int64_t{count} * thread / size(), std::memory_order_relaxed);
    shares_[thread].end = int64_t{count} * (thread + 1) / size();
  }
  ++epoch_;
  epoch_.notify_all();
  work(0);
  ++epoch_;
  for (Share& share : shares_)
    while (share.joined) spin_until([&] { return !share.joined; });
}

// The caller visits every share, so that no task is left. If the workers did too, each loop would end with threads
// squared cache misses, so they visit only those that lie a power of two away.
void ThreadPool::work(int thread) {
  for (int offset = 0; offset < size(); offset += thread == 0 || offset == 0 ? 1 : offset) {
    Share& share = shares_[(thread + offset) % size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      int task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) call_(context_, task, thread);
    }
  }
}

void ThreadPool::serve(int thread) {
  run_at_full_speed();
  for (unsigned seen = 0; !stopping_;) {
    if (!spin_ || !spin_until([&] { return epoch_ != seen; })) epoch_.wait(seen);
    seen = epoch_;
    if (seen % 2 == 0) continue;
    shares_[thread].joined = true;
    if (epoch_ == seen) work(thread);  // else the loop closed first, and its data may be gone
    shares_[thread].joined.store(false, std::memory_order_release);
  }
}

}  // namespace forerun
